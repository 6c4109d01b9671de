"""The terminal and JSON output of `fewshot evaluate` and of the `evaluate` and `report` stages."""

import json
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.constants import NEAR_DUPLICATE_SOURCE
from ..core.formatting import format_count, format_list, format_truncated_list
from ..core.statistics import compute_episode_half_width
from ..evaluation.results import (
    ALL_CLASSES_SETTING,
    ClassResult,
    Coverage,
    Detection,
    EpisodicResult,
    Metrics,
    Result,
)
from .comparison import ASYMMETRIC_INTERVAL_NOTE
from .estimates import STORED_DECIMALS, Estimate, estimate_difference
from .run_groups import MISSING_VALUE, Scores
from .tables import format_difference, format_estimate, format_method, format_setting, format_table

ONE_CLASS_SETTING = "one_class"
MAX_CLASS_ROWS = 30
MAX_CONFUSIONS_PER_CLASS = 3
MAX_LISTED_LABEL_ERRORS = 10
MAX_LISTED_DUPLICATES = 5
ACCURACY_HEADER = "accuracy % (95% interval)"
EPISODE_ACCURACY_HEADER = "accuracy % (95% interval over episodes)"
CLASS_INTERVAL_HEADER = "over episodes and classes"

type NamedResults = Sequence[tuple[str, Result]]  # each model's name and result


class _Row(NamedTuple):
    model_name: str
    result: Result
    setting_name: str
    metrics: Metrics
    difference: Estimate | None  # from the first model that has this setting


def convert_results_to_json(results: NamedResults, per_episode: bool = False) -> list[dict[str, Any]]:
    """Return one flat object for each model and setting, with None in place of NaN.

    With `per_episode`, the object of an episodic setting also has `episode_accuracies`, in episode order.
    """
    objects = []
    for model_name, result, setting_name, metrics, difference in _iter_rows(results):
        values: dict[str, Any] = {"model": model_name, "setting": setting_name, **metrics.to_json()}
        if isinstance(result, ClassResult):
            values |= result.details_to_json()
        elif per_episode:
            values["episode_accuracies"] = result.samples[setting_name].accuracies
        if difference:
            values["difference"] = {
                "accuracy": round(difference.value, STORED_DECIMALS),
                "ci95": round(difference.half_width, STORED_DECIMALS),
                "paired": difference.paired,
            }
        objects.append(values)
    return json.loads(json.dumps(objects), parse_constant=lambda _: None)


def format_results(results: NamedResults) -> str:
    """Format the results of one protocol, comparing each model with the first."""
    sections = [
        _format_class_result(name, result) for name, result in results if isinstance(result, ClassResult)
    ]
    if len(sections) == 1:
        return sections[0]
    rows = list(_iter_rows(results))
    episodic_results = [result for _, result in results if isinstance(result, EpisodicResult)]
    sections += [
        _format_model_table(rows),
        "Episodes use only the images, not the class names."
        if episodic_results
        else ASYMMETRIC_INTERVAL_NOTE,
    ]
    if any(row.difference and not row.difference.paired for row in rows):
        sections.append("The models were scored on different images, so some differences are unpaired.")
    if any(samples.class_recalls for result in episodic_results for samples in result.samples.values()):
        sections.append(
            "Papers report the interval over episodes. There are few classes, so the wider interval, "
            "and that of a difference, add the variance between classes."
        )
    return "\n\n".join(sections)


def format_stage_result(params: dict[str, Any], result: Result) -> str:
    """Format the result of the `evaluate` stage, given the model's resolved parameters."""
    method = format_method(params["model.method"])
    if isinstance(result, ClassResult):
        return f"\n{_format_class_result(f'{method} with {params["model.encoder"]}', result)}\n"
    table = format_table(list_episodic_rows(result))
    return f"\n{method} on {params['data.source']}, test classes:\n{table}\n"


def list_episodic_rows(result: EpisodicResult) -> list[list[str]]:
    """Return a header and each setting's accuracy, with its intervals."""
    rows = [[format_setting(name), *_format_episodic_cells(result, name)] for name in result.metrics]
    return _drop_empty_columns([["setting", EPISODE_ACCURACY_HEADER, CLASS_INTERVAL_HEADER], *rows])


def _format_episodic_cells(result: EpisodicResult, setting_name: str) -> list[str]:
    """Return the accuracy with its interval over episodes, and the wider interval if classes are few."""
    metrics, samples = result.metrics[setting_name], result.samples[setting_name]
    if not samples.class_recalls:
        return [format_estimate(metrics.accuracy, metrics.ci95), ""]
    episode_width = round(compute_episode_half_width(np.array(samples.accuracies)), STORED_DECIMALS)
    return [format_estimate(metrics.accuracy, episode_width), f"± {100 * metrics.ci95:.2f}"]


def _drop_empty_columns(rows: list[list[str]]) -> list[list[str]]:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return list(map(list, zip(*columns, strict=True)))


def _iter_rows(results: NamedResults) -> Iterator[_Row]:
    baselines: dict[str, Scores] = {}
    for model_name, result in results:
        for name, metrics, scores in _iter_setting_scores(result):
            baseline = baselines.setdefault(name, scores)
            difference = None if baseline is scores else estimate_difference(baseline, scores)
            yield _Row(model_name, result, name, metrics, difference)


def _iter_setting_scores(result: Result) -> Iterator[tuple[str, Metrics, Scores]]:
    if isinstance(result, ClassResult):
        values, key = np.array([result.sample_accuracies]), str(result.sample_rows)
        scores = Scores(values, "images", key, result.metrics.ci95, image_groups=result.sample_groups)
        yield ONE_CLASS_SETTING if result.detection else ALL_CLASSES_SETTING, result.metrics, scores
        return
    for name, samples in result.samples.items():
        # The models of one call share their episodes, although each preprocesses the images differently.
        values, key = np.array([samples.accuracies]), str(len(samples.accuracies))
        recalls = np.array([samples.class_recalls]) if samples.class_recalls else None
        yield name, result.metrics[name], Scores(values, samples.unit, key, class_recalls=recalls)


def _format_model_table(rows: list[_Row]) -> str:
    header = EPISODE_ACCURACY_HEADER if isinstance(rows[0].result, EpisodicResult) else ACCURACY_HEADER
    lines = [["model", "setting", header, CLASS_INTERVAL_HEADER, "difference from first model"]]
    for model_name, result, setting_name, metrics, difference in rows:
        cell = format_difference(difference.value, difference.half_width) if difference else ""
        if difference and difference.includes_zero:
            cell += " (not significant)"
        if isinstance(result, EpisodicResult):
            accuracy = _format_episodic_cells(result, setting_name)
        else:
            accuracy = [format_estimate(metrics.accuracy, metrics.ci95), ""]
        lines.append([format_model_name(model_name, result), format_setting(setting_name), *accuracy, cell])
    return format_table(_drop_empty_columns(lines))


def format_model_name(name: str, result: Result) -> str:
    """Return `name`, qualified if only the encoder of a saved classifier was evaluated."""
    is_refitted = isinstance(result, ClassResult) and result.refitted
    return f"the encoder of {name}, with a new head" if is_refitted else name


def _format_class_result(model_name: str, result: ClassResult) -> str:
    metrics = result.metrics
    if result.detection:
        title = f"{format_model_name(model_name, result)}: AUROC {result.detection.auroc:.1%}"
        notes = [title, *list_detection_notes(result.detection), *list_group_notes(result)]
        return "\n".join([*notes, "", format_table(list_detection_rows(result, result.detection))])
    auroc = "" if metrics.unknown_auroc is None else f" Open-set AUROC {metrics.unknown_auroc:.1%}."
    summary = [
        f"{format_model_name(model_name, result)}: accuracy {format_accuracy(result)}",
        describe_protocol(result),
        f"Calibration error {metrics.calibration_error:.1%}.{auroc}",
        *list_group_notes(result),
    ]
    sections = ["\n".join(summary), _format_class_table(result)]
    if result.coverage:
        sections.append("\n".join(list_coverage_notes(result.coverage)))
        sections.append(format_table(list_coverage_rows(result.coverage, result.group_count or 0)))
    if len(points := list_learning_curve_points(result)) > 1:
        header = ["examples per class", *(f"{shot:g}" for shot, _ in points)]
        sections.append(format_table([header, ["accuracy", *(f"{value:.1%}" for _, value in points)]]))
    if label_errors := [
        f"{_escape(error.file)}: predicted as {_escape(error.predicted_label)} ({error.probability:.0%})"
        for error in result.suspected_label_errors
    ]:
        sections.append(f"Possible label errors:{format_list(label_errors, MAX_LISTED_LABEL_ERRORS)}")
    if pairs := [" and ".join(map(_escape, pair.files)) for pair in result.near_duplicates]:
        sections.append(f"These near-duplicates share a group:{format_list(pairs, MAX_LISTED_DUPLICATES)}")
    return "\n\n".join(sections)


def _format_class_table(result: ClassResult) -> str:
    classes = sorted(result.classes.items(), key=lambda item: item[1].recall)
    rows = [format_class_row(result, label) for label, _ in classes[:MAX_CLASS_ROWS]]
    table = format_table([["class", "images", "recall", "precision", "predicted as"], *rows])
    if omitted_count := len(classes) - len(rows):
        return f"{table}\n... and {omitted_count} more with at least that recall; --json lists all classes."
    return table


def _escape(label_or_path: object) -> str:
    """Escape terminal control characters."""
    return format_truncated_list([str(label_or_path)])


def format_class_row(result: ClassResult, label: Hashable) -> list[str]:
    """Return a class's label, image count, recall, precision, and most frequent incorrect predictions."""
    score = result.classes[label]
    precision = MISSING_VALUE if score.precision is None else f"{score.precision:.0%}"
    confusions = [item for item in result.confusions if item.label == label][:MAX_CONFUSIONS_PER_CLASS]
    predictions = ", ".join(f"{_escape(item.predicted_label)} ({item.image_count})" for item in confusions)
    return [_escape(label), str(score.image_count), f"{score.recall:.0%}", precision, predictions]


def list_detection_notes(detection: Detection) -> list[str]:
    """Return sentences on the anomalies caught and the false alarms."""
    caught, false_alarms = (
        f"{value:.1%} (95% interval {low:.1%} to {high:.1%})"
        for value, (low, high) in [
            (detection.caught, detection.caught_interval),
            (detection.false_alarms, detection.false_alarm_interval),
        ]
    )
    rate = f"{100 * detection.target_rate:g}%"
    return [
        f"Every class but {_escape(detection.normal_label)} is an anomaly.",
        f"An image is rejected below a similarity of {detection.threshold:.3f}.",
        f"At the examples' threshold for {rate} false alarms, {caught} of the anomalies are caught.",
        f"False alarms on the test images: {false_alarms}.",
        f"With the threshold set in hindsight for {rate}, {detection.hindsight_caught:.1%} are caught.",
    ]


def list_detection_rows(result: ClassResult, detection: Detection) -> list[list[str]]:
    """Return a header, and each class's image count and rejected fraction."""
    rows = [["class", "images", "rejected"]]
    for label, score in result.classes.items():
        rejected = 1 - score.recall if label == detection.normal_label else score.recall
        rows.append([_escape(label), str(score.image_count), f"{rejected:.0%}"])
    return rows


def list_coverage_notes(coverage: Coverage) -> list[str]:
    """Return the coverage at the highest supported precision, then sentences on how to read the table."""
    if supported := [target for target in coverage.targets if target.threshold is not None]:
        target = supported[-1]
        summary = f"At {target.precision:.0%} precision, {target.coverage:.0%} of images are accepted."
    else:
        summary = f"These images support no threshold for {coverage.targets[0].precision:.0%} precision."
    notes = [
        summary,
        "A supported threshold is the one that fit --target-precision would store for these images."
        if coverage.matches_fit
        else "A supported threshold passes on these images the significance test of fit --target-precision.",
        "The best threshold in hindsight is optimistic: new images may miss the target.",
    ]
    if not coverage.calibrated:
        notes.append("The probabilities are uncalibrated, because too few examples could be held out.")
    return notes


def list_coverage_rows(coverage: Coverage, group_count: int) -> list[list[str]]:
    """Return a header, and the threshold and coverage for each target precision."""
    rows = [["precision", "supported threshold", "accepted", "accepted in hindsight"]]
    for target in coverage.targets:
        reason = f" (needs {target.min_groups}+ groups)" if group_count < target.min_groups else ""
        cells = [f"none{reason}", MISSING_VALUE]
        if target.threshold is not None:
            cells = [f"{target.threshold:.3f}", f"{target.coverage:.0%}"]
        rows.append([f"{target.precision:.0%}", *cells, f"{target.hindsight_coverage:.0%}"])
    return rows


def format_accuracy(result: ClassResult) -> str:
    """Format the balanced accuracy with its confidence limits."""
    low, high = result.interval
    return f"{result.metrics.accuracy:.1%} (95% interval {low:.1%} to {high:.1%})"


def describe_protocol(result: ClassResult) -> str:
    """Return a sentence on the metric and on how the images were held out."""
    prefix = f"Balanced accuracy on {result.image_count:,}"
    if result.fold_count:
        return f"{prefix} images, by {result.fold_count}-fold cross-validation."
    return f"{prefix} test images."


def describe_groups(group_count: int, sources: list[str]) -> str:
    """Return a phrase such as "24 groups, from column patient and near-duplicates"."""
    return format_count(group_count, "group") + (f", from {' and '.join(sources)}" if sources else "")


def list_group_notes(result: ClassResult) -> list[str]:
    """Return sentences on the groups, and on the classes and images that were not scored."""
    notes = []
    if result.group_count is not None:
        groups = describe_groups(result.group_count, result.group_sources)
        notes.append(
            f"The {'' if result.fold_count else 'scored '}images form {groups}, each held out as a whole."
        )
        if set(result.group_sources) <= {NEAR_DUPLICATE_SOURCE}:
            notes.append("If other images show the same object or patient, declare that with --groups.")
    if result.leaked_files:
        count = format_count(len(result.leaked_files), "image")
        notes.append(f"Excluded for sharing a group with an example: {count}.")
    if result.unscored_labels:
        reason = "they have no test images"
        if result.fold_count:
            reason = "a class with a single image or group cannot be estimated on new groups"
        labels = format_truncated_list(list(map(str, result.unscored_labels)), max_count=20)
        notes.append(f"Used but not scored, since {reason}: {labels}.")
    return notes


def list_learning_curve_points(result: ClassResult) -> list[tuple[float, float]]:
    """Return (examples per class, accuracy) pairs. The last is the result with all examples."""
    max_shot = result.examples_per_class
    points = [(point.shot, point.accuracy) for point in result.learning_curve if point.shot < max_shot]
    return [*points, (max_shot, result.metrics.accuracy)]
