"""Render the HTML report, and record the results in MLflow."""

from pipeline.core.config import read_yaml
from pipeline.core.io import read_json, write_directory_atomically, write_json
from pipeline.data.split import Split
from pipeline.evaluation.results import RESULT_FILE_STEMS, parse_result
from pipeline.project.defaults import select_changed_params
from pipeline.project.paths import EVALUATE_DIRECTORY, PARAMS_FILE, PREPARED_DIRECTORY, REPORT_DIRECTORY
from pipeline.project.recording import record_runs
from pipeline.project.revisions import Snapshot
from pipeline.project.runs import read_few_shot_run, read_zero_shot_run
from pipeline.reporting.html import Report, render_report
from pipeline.reporting.tables import format_zero_shot_table
from pipeline.reporting.text import format_stage_result
from stages import run_stage

REPORT_NAME, REDACTED_REPORT_NAME = "report.html", "report-without-images.html"
TITLE_KEYS = ("data.source", "model.method")  # the report's title already shows them


def main() -> None:
    """Write the report and, for a user's own images, a copy without them that is safe to upload."""
    few_shot_run = read_few_shot_run(Snapshot())
    zero_shot_runs = [
        read_zero_shot_run(Snapshot(), name) for name in read_yaml(PARAMS_FILE)["zero_shot"]["datasets"]
    ]
    stored_runs = [few_shot_run, *zero_shot_runs]
    report = Report(
        result=parse_result(
            {stem: read_json(EVALUATE_DIRECTORY / f"{stem}.json") for stem in RESULT_FILE_STEMS}
        ),
        train_split=Split.load(PREPARED_DIRECTORY / "train"),
        test_split=Split.load(PREPARED_DIRECTORY / "test"),
        training_metadata=few_shot_run.training_metadata,
        evaluation_metadata=few_shot_run.evaluation_metadata or {},
        zero_shot_metadata=[stored_run.training_metadata for stored_run in zero_shot_runs],
        curves=few_shot_run.curves,
        changed_params=select_changed_params(few_shot_run.training_metadata.get("asked", {}), TITLE_KEYS),
    )
    shareable_name = REDACTED_REPORT_NAME if report.test_split.is_private else REPORT_NAME
    with write_directory_atomically(REPORT_DIRECTORY) as directory:
        for name in {REPORT_NAME, shareable_name}:
            page = render_report(report, include_images=name == REPORT_NAME)
            (directory / name).write_text(page, "utf-8", "backslashreplace")
        result_hashes = [stored_run.result_hash for stored_run in stored_runs]
        write_json(directory / "run.json", {"shows": result_hashes, "shareable": shareable_name})
    print(format_stage_result(report.training_metadata["params"], report.result))
    for metadata in report.zero_shot_metadata:
        print(format_zero_shot_table(metadata))
    print(f"The report is {REPORT_DIRECTORY / REPORT_NAME}")
    record_runs(stored_runs)


if __name__ == "__main__":
    run_stage(main)
