"""Complete user workflows, from installation to prediction."""

import csv
import json
import shutil
import tomllib
from functools import partial
from http.server import SimpleHTTPRequestHandler
from importlib.metadata import distribution

import numpy as np
import pytest
from helpers import (
    GIT_IDENTITY,
    ROOT,
    TINY_PARAMS,
    Project,
    create_cub_archive,
    create_drawing_directory,
    create_photo_directory,
    create_textured_photo,
    create_timm_directory,
    read_manual_blocks,
    run_http_server,
)
from packaging.requirements import Requirement

pytestmark = pytest.mark.slow


def test_user_photos_from_init_to_prediction(tmp_path):
    photos = create_photo_directory(tmp_path / "my photos", range(12))
    for label in range(12):
        (photos / f"class {label}").rename(photos / f"<b>{label}")
    rows = [[f"<b>{label}", *map(str, np.random.default_rng(label).uniform(0, 1, 27))] for label in range(12)]
    (tmp_path / "table.csv").write_text(
        "\n".join(map(",".join, [["label", *(f"a{n}" for n in range(27))], *rows]))
    )
    Project(tmp_path).run("fewshot init project --data 'my photos' --attributes table.csv")
    project = Project(tmp_path / "project", FEWSHOT_MIRROR=str(tmp_path / "nothing"))
    project.set_params(
        {"model.encoder": "resnet18.a1_in1k", "zero_shot.encoder": "pixels", "zero_shot.size": 16}
    )
    project.set_params({"data.split": "classes", "data.size": 64})
    assert "Episodes fitted to the 2 test classes" in project.run("dvc repro")
    assert project.read_json("results/evaluate/metrics.json")["2way_5shot"]["accuracy"] > 0.9
    assert "accuracy" in project.read_json("results/zero_shot/own.json")["own"]

    full_report, shareable_report = (
        (project / "results/report" / name).read_text()
        for name in ("report.html", "report-without-images.html")
    )
    assert (
        "&lt;b&gt;" in full_report
        and "<td><b>1" not in full_report.split("A test episode")[1].split("Zero-shot")[0]
    )
    assert full_report.count("data:image") > shareable_report.count("data:image") == 3
    [run] = project.list_runs()
    assert [file.path for file in project.create_mlflow_client().list_artifacts(run.info.run_id)] == [
        "model",
        "params.yaml",
        "report-without-images.html",
    ]

    queries = create_photo_directory(tmp_path / "queries", [3, 7], images=1, first=50)
    output = project.run(f"fewshot predict --support '{photos}' {queries}", stderr=None)
    assert [row["label"] for row in csv.DictReader(output.splitlines())] == ["<b>3", "<b>7"]
    output = project.run(f"fewshot predict --attributes ../table.csv --json --top-k 2 {queries}", stderr=None)
    assert len(json.loads(output)) == 4


def test_cub_archive_is_tracked_by_content_and_downloaded_once(tmp_path):
    archive = create_cub_archive(tmp_path / "cub.tgz")
    values = {
        "zero_shot.datasets": ["cub"],
        "zero_shot.encoder": str(create_timm_directory(tmp_path / "timm")),
        "zero_shot.size": 32,
    }
    project = Project.create_tiny(tmp_path / "project", values | {"cub.archive": str(archive)})
    assert project.run_and_list_stages("dvc repro zero_shot") == ["features", "zero_shot"]
    results = project.read_json("results/zero_shot/cub.json")
    assert list(results) == ["standard", "proposed"] and results["proposed"]["crop"] == "box crops"

    rows = [f"{label:03}.Bird,{label % 7},{label % 5}" for label in range(1, 201)]
    (tmp_path / "table.csv").write_text("\n".join(["label,a,b", *rows]))
    project.set_params({"zero_shot.attributes": str(tmp_path / "table.csv")})
    assert project.run_and_list_stages("dvc repro zero_shot") == ["zero_shot"]
    assert project.read_json("results/zero_shot/cub/model/config.json")["classifies_from"]["names"] == [
        "a",
        "b",
    ]
    assert project.read_json("results/zero_shot/cub.json")["proposed"]["attributes"] == "table.csv"

    create_cub_archive(archive, salt=5)
    with run_http_server(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as url:
        project.set_params({"cub.archive": f"{url}/cub.tgz"})
        assert project.run_and_list_stages("dvc repro features") == ["features"]
    assert project.run_and_list_stages("dvc repro features") == []

    project.set_params(
        {"data.source": "sources/cub.yaml", "data.size": 16, "zero_shot.datasets": [], "train.query": 2}
    )
    assert project.run_and_list_stages() == [
        "download",
        "preprocess",
        "episodes",
        "train",
        "evaluate",
        "report",
    ]
    project.set_params({"cub.archive": str(archive)})
    create_cub_archive(archive, salt=9)
    assert project.run_and_list_stages("dvc repro preprocess") == ["download", "preprocess"]


def test_new_weights_in_an_encoder_directory_rerun_train(tmp_path):
    encoder = create_timm_directory(tmp_path / "timm")
    project = Project.create_tiny(tmp_path / "project", {"model.encoder": str(encoder), "train.episodes": 0})
    project.run("dvc repro train")
    before = (project / "results/model/model.safetensors").read_bytes()
    create_timm_directory(encoder)
    assert project.run_and_list_stages("dvc repro train") == ["train"]
    assert (project / "results/model/model.safetensors").read_bytes() != before


def test_documented_custom_methods_and_encoder_train_and_predict(project, tmp_path):
    manhattan, minkowski, linear = read_manual_blocks("docs/methods.md", "python")
    project.append("pipeline/methods/yours.py", manhattan)
    project.append("pipeline/methods/tuned.py", minkowski)
    project.append(
        "pipeline/methods/__init__.py",
        "from .yours import Manhattan\nfrom .tuned import Minkowski\n"
        "METHODS |= {'manhattan': Manhattan, 'minkowski': Minkowski}\n",
    )
    support = create_drawing_directory(tmp_path / "support", [0, 1])
    predict_arguments = f"predict --support {support} {support}"

    command = "dvc exp run -S model.method=minkowski -S +model.options.power=1.5 train"
    assert project.run_and_list_stages(command) == ["train"]
    assert project.read_json("results/train/run.json")["params"]["model.options.power"] == 1.5
    assert "stopped before `evaluate`" in project.run("fewshot compare")
    assert "0_0.png,class 0" in project.run(f"python -m pipeline {predict_arguments}")
    assert "python -m pipeline" in project.run(f"fewshot {predict_arguments}", fails=True)

    project.set_params({"model.method": "manhattan", "model.options": {}})
    assert project.run_and_list_stages("dvc repro evaluate") == ["train", "evaluate"]
    assert project.read_json("results/evaluate/metrics.json")["5way_1shot"]["accuracy"] > 0.6

    project.append("pipeline/encoders/yours.py", linear)
    project.append(
        "pipeline/encoders/__init__.py", "from .yours import linear\nENCODERS['linear'] = linear\n"
    )
    project.set_params({"model.method": "prototypical", "model.encoder": "linear"})
    project.run("python -m stages.train")
    assert "the encoder 'linear', which this code lacks" in project.run(
        f"fewshot {predict_arguments}", fails=True
    )


def test_clone_without_the_images_pulls_records_and_predicts(tmp_path):
    photos = create_photo_directory(
        tmp_path / "photos", range(8), images=4, create_image=create_textured_photo
    )
    values = {
        "data.source": str(photos),
        "data.size": 16,
        "model.encoder": "pixels",
        "zero_shot.datasets": [],
    }
    project = Project.create_tiny(
        tmp_path / "project", values | {"train.episodes": 0, "train.way": "auto", "evaluate.ways": "auto"}
    )
    project.run(f"dvc remote add -d shared {tmp_path / 'remote'}")
    project.run("dvc repro")
    project.commit()
    project.run("dvc push")
    moved_photos = photos.rename(tmp_path / "moved")

    project.run("git clone . ../clone")
    clone = Project(tmp_path / "clone")
    clone.run("dvc pull")
    assert "does not exist" in clone.run("dvc repro", fails=True)
    clone.run("fewshot record")
    assert len(clone.list_runs()) == 1 and (clone / "results/report/report.html").exists()
    assert "7_0.png,class 7" in clone.run(f"fewshot predict --support {moved_photos} {moved_photos}")


def test_evaluate_rejects_a_model_trained_on_another_class_split(project):
    metadata = project.read_json("data/prepared/test/classes.json")
    (project / "data/prepared/test/classes.json").write_text(
        json.dumps(metadata | {"training_classes": "others"})
    )
    assert "trained on other data" in project.run("python -m stages.evaluate", fails=True)


def link_dependencies(venv):
    """Link the declared dependencies, and no other package, into `venv`. Installing them takes minutes."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pending, visited = list(map(Requirement, declared)), set()
    [site_packages] = venv.glob("lib/*/site-packages")
    while pending:
        if (requirement := pending.pop()) in visited:
            continue
        visited.add(requirement)
        package = distribution(requirement.name)
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(package.locate_file(name))
        environments = [{"extra": extra} for extra in ("", *requirement.extras)]
        for child in map(Requirement, package.requires or ()):
            if not child.marker or any(map(child.marker.evaluate, environments)):
                pending.append(child)
    (venv / "bin/dvc").write_text(f'#!/bin/sh\nexec {venv}/bin/python -m dvc "$@"\n')
    (venv / "bin/dvc").chmod(0o755)


def test_package_installs_from_a_wheel_and_a_git_url(tmp_path):
    source = Project(tmp_path / "source")
    for name in Project(ROOT).run("git ls-files --cached --others --exclude-standard").splitlines():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    source.run("git init")
    source.commit()
    source.run("python -m pip wheel --no-deps --wheel-dir .. .")
    source.run(f"python -m venv {tmp_path / 'venv'}")
    # PATH excludes the test environment, and Git has no identity.
    path = f"{tmp_path / 'venv/bin'}:{shutil.which('git').rpartition('/')[0]}:/bin"
    user = Project(tmp_path, PATH=path, GIT_CONFIG_GLOBAL="/dev/null", **dict.fromkeys(GIT_IDENTITY))
    link_dependencies(tmp_path / "venv")
    user.run(f"pip install --no-index {next(tmp_path.glob('*.whl'))}")
    user.run("fewshot init wheel --preset demo")
    project = Project(tmp_path / "wheel", **user.env)
    project.set_params(TINY_PARAMS)
    assert "generated characters" in project.run("dvc repro")
    assert (project / "results/report/report.html").exists()

    user.run(f"pip install --force-reinstall --no-deps git+{source.directory.as_uri()}")
    user.run("fewshot init git --preset demo")
    Project(tmp_path / "git", **user.env).run("dvc exp run download")
    assert (tmp_path / "git/.fewshot-release").read_text() == (project / ".fewshot-release").read_text()
