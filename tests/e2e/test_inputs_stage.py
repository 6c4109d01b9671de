"""Real `dvc` processes never delete, modify or commit a user's files."""

import itertools
import re

import pytest
from helpers import Project, create_photo, create_photo_directory


@pytest.fixture
def new_project(tmp_path):
    return Project.create_tiny(tmp_path / "project", {"data.size": 16, "zero_shot.datasets": []})


def write_label_table(directory):
    paths = sorted(directory.glob("**/class */*"))
    rows = [f"{path.relative_to(directory)},{path.parent.name}" for path in paths]
    (directory / "labels.csv").write_text("\n".join(["filename,label", *rows]))
    return directory / "labels.csv"


def stat_files(directory):
    paths = [directory, *directory.rglob("*")]
    return {path: (path.stat().st_mode, path.stat().st_mtime_ns) for path in paths}


@pytest.mark.slow
def test_repro_tracks_images_in_data_raw_without_modifying_them(new_project):
    photos = create_photo_directory(new_project / "data/raw", range(6), images=2)
    new_project.set_params(
        {"data.source": "data/raw", "zero_shot.datasets": ["own"], "zero_shot.attributes": "table.csv"}
    )
    new_project.append("table.csv", "label,a\nclass 0,1\n")
    new_project.run("dvc repro preprocess")
    create_photo(0, 9).save(photos / "class 0/new.png")
    before = stat_files(photos)
    assert new_project.run_and_list_stages("dvc repro preprocess") == ["preprocess"]
    new_project.run("dvc remove --outs inputs download preprocess")
    assert stat_files(photos) == before


def test_repro_rejects_images_in_the_first_output_before_deleting_it(new_project):
    photos = create_photo_directory(new_project / "data/fewshot_inputs/mine", range(6), images=2)
    before = stat_files(photos)
    new_project.set_params({"data.source": "data/fewshot_inputs/mine"})
    assert "is inside data/fewshot_inputs, which DVC deletes" in new_project.run("dvc repro", fails=True)
    assert stat_files(photos) == before


@pytest.mark.slow
def test_exp_run_preserves_user_files_in_existing_outputs(project):
    directories = [project / output / "mine" for output in ("data/prepared", "results/report")]
    before = [stat_files(create_photo_directory(directory, range(2), images=2)) for directory in directories]
    files = [project / "results/model" / name for name in ("labels.csv", "1.jpg", "no extension")]
    for path in files:
        path.write_text("mine")
    output = project.run("dvc exp run -S data.source=data/prepared/mine", fails=True)
    assert "is inside data/prepared" in output
    assert [path.read_text() for path in files] == ["mine"] * 3
    assert list(map(stat_files, directories)) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "option", "stage"), [("my [photos]", "", "inputs"), ("labels.csv", "--temp", "preprocess")]
)
def test_exp_run_commits_no_user_file(new_project, source, option, stage):
    photos = create_photo_directory(new_project / "my [photos]", range(6), images=3)
    for path, suffix in zip(sorted(photos.glob("*/*")), itertools.cycle(["", ".mpo", ".jpg_large"])):
        path.rename(path.with_suffix(suffix))
    if source == "labels.csv":
        create_photo(0, 9).save(new_project / "top-level-image", "PNG")
        new_project.append(write_label_table(new_project.directory), "\ntop-level-image,class 0")
    else:
        write_label_table(photos)
    new_project.run(f"dvc exp run {option} -S \"data.source='{source}'\" {stage}")
    new_project.commit()
    committed = new_project.run("git log --all --name-only --format=").splitlines()
    assert "dvc.lock" in committed
    assert not [name for name in committed if re.search(r"photos\]|labels.csv|top-level-image", name)]


def test_inputs_stage_summarizes_the_data_without_importing_torch(new_project, tmp_path):
    for group in range(6):
        create_photo_directory(tmp_path / f"photos/group {group}", [2 * group, 2 * group + 1], images=2)
    new_project.set_params({"data.source": str(tmp_path / "photos")})
    output = new_project.run("python -X importtime -m stages.inputs")
    assert re.search("6 classes, 24 images.*data.nested.*12 classes", output)
    assert not re.search(r"\| +(torch|pandas)$", output, re.MULTILINE)
