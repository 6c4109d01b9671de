"""Signals, unreachable servers, corrupt stores, full disks and distributed runs."""

import os
import re
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest
from dvc.repo import Repo
from helpers import (
    Project,
    create_drawing_directory,
    create_photo_directory,
    create_timm_directory,
    find_free_port,
    restore_sigint,
    wait_until,
)

from pipeline.core.io import hash_path
from pipeline.project.scaffold import create_project

pytestmark = pytest.mark.slow


def get_checkpoint_mtimes(project):
    return {path: path.stat().st_mtime_ns for path in (project / ".fewshot/checkpoints").glob("[!.]*")}


def interrupt_training(project, signal_number):
    before = get_checkpoint_mtimes(project)
    process = project.start(
        "dvc repro train", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, preexec_fn=restore_sigint
    )
    wait_until(lambda: get_checkpoint_mtimes(project) != before)
    os.killpg(process.pid, signal_number)
    assert "Traceback" not in process.communicate()[0]
    assert not (project / "results/model").exists()


def test_interrupted_training_resumes_with_identical_outputs_and_one_run(project):
    code = project / "pipeline/training/loop.py"
    code.write_text(
        code.read_text().replace("CHECKPOINT_INTERVAL_SECONDS = 15", "CHECKPOINT_INTERVAL_SECONDS = 0.5")
    )
    project.set_params({"train.episodes": 200})
    interrupt_training(project, signal.SIGKILL)
    interrupt_training(project, signal.SIGINT)

    project.set_params({"seed": 1, "train.episodes": 2})
    assert "Resuming" not in project.run("dvc repro train")
    project.set_params({"seed": 0, "train.episodes": 200})
    assert "Resuming" in project.run("dvc repro evaluate")
    resumed_hashes = [hash_path(project / "results" / name) for name in ("model", "train")]
    [run] = [run for run in project.list_runs() if run.data.params["train.episodes"] == "200"]
    steps = [
        point.step for point in project.create_mlflow_client().get_metric_history(run.info.run_id, "loss")
    ]
    assert (run.info.status, sorted(steps)) == ("FINISHED", list(range(2, 201, 2)))

    assert "Resuming" not in project.run("dvc repro --force --single-item train")
    assert [hash_path(project / "results" / name) for name in ("model", "train")] == resumed_hashes


def test_unreachable_tracking_server_warns_and_record_logs_the_run_later(tmp_path):
    project = Project.create_tiny(tmp_path / "project")
    project.env["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{find_free_port()}"
    assert "`fewshot record` records them later" in project.run("dvc exp run -n offline -S seed=1 evaluate")
    del project.env["MLFLOW_TRACKING_URI"]
    source_commit = project.get_head_commit()
    project.commit()
    assert "warning" not in project.run("fewshot record")
    [run] = [run for run in project.list_runs() if run.data.params["seed"] == "1"]
    assert re.fullmatch(r".*seed=1, .*prototypical \(offline\)", run.info.run_name)
    assert "5way_1shot.accuracy" in run.data.metrics
    assert project.get_logged_model_of(run).tags["mlflow.source.git.commit"] == source_commit


def test_store_survives_sigint_during_creation_in_a_path_with_url_characters(project, tmp_path):
    project = Project(project.directory.rename(tmp_path / "my%20 project?#"))
    project.run("rm -r mlflow.db mlartifacts")
    process = project.start("fewshot record", preexec_fn=restore_sigint)
    wait_until(lambda: list(project.directory.glob("mlflow.db*-journal")), interval_seconds=0.01)
    os.killpg(process.pid, signal.SIGINT)
    process.wait()
    assert project.run("fewshot record") == ""
    assert list(tmp_path.iterdir()) == [project.directory] and len(project.list_runs()) == 1
    assert project.run("git status --porcelain") == ""


@pytest.mark.parametrize("corruption", ["truncated", "partially migrated"])
def test_corrupt_store_error_gives_a_working_recovery_command(project, corruption):
    if corruption == "truncated":
        os.truncate(project / "mlflow.db", 30_000)
    else:  # the state after SIGINT in releases up to 0.2.0
        with closing(sqlite3.connect(project / "mlflow.db")) as connection:
            connection.executescript(
                "DELETE FROM experiments; DELETE FROM alembic_version; DROP TABLE inputs"
            )
    project.run(re.search("`(mv .*?)`", project.run("fewshot ui", fails=True))[1])
    project.run("fewshot record")
    [run] = project.list_runs()
    assert "5way_1shot.accuracy" in run.data.metrics


def test_commands_work_while_dvc_holds_its_lock(project):
    project.run("dvc exp run -n same")
    with Repo(str(project.directory)) as repo, repo.lock:
        assert "same" in project.run("fewshot compare")
        with project.run_server("fewshot ui --port {port}") as url:
            assert "choose another" in project.run(f"fewshot ui --port {url.rpartition(':')[2]}", fails=True)


def test_compare_and_predict_work_in_a_moved_read_only_project(project, trained, tmp_path):
    [run], support = project.list_runs(), create_drawing_directory(tmp_path / "support", [0, 1])
    with closing(sqlite3.connect(project / "mlflow.db")) as connection, connection:
        for table in ("experiments", "logged_models"):
            assignment = "artifact_location = replace(artifact_location, ?, 'file:///gone')"
            connection.execute(f"UPDATE {table} SET {assignment}", [trained.directory.as_uri()])
    project.run("rm -r .fewshot .dvc/tmp")
    project.run("chmod -R a-w .")
    prefix = "setpriv --bounding-set -dac_override " * (os.geteuid() == 0)  # root ignores file modes
    try:
        project.run(f"{prefix}touch new", fails=True)
        assert "HEAD workspace" in project.run(f"{prefix}fewshot compare HEAD workspace")
        command = (
            f"{prefix}fewshot predict --model runs:/{run.info.run_id}/model --support {support} {support}"
        )
        assert "0_0.png,class 0" in project.run(command)
    finally:
        project.run("chmod -R u+w .")


@pytest.mark.parametrize(("stage", "output"), [("preprocess", "data/prepared"), ("train", "results/model")])
def test_full_disk_leaves_no_partial_output(project, stage, output):
    project.run(f"rm -rf {output}")
    assert "error: [Errno 27]" in project.run(
        f"bash -c 'ulimit -f 500; python -m stages.{stage}'", fails=True
    )
    assert not (project / output).exists() and not list(project.directory.rglob(".partial-*"))


def test_two_ranks_sample_different_episodes_and_reach_identical_weights(project):
    (spy := project.directory.parent / "spy.py").write_text(
        "import json, os, runpy\n"
        "from pipeline.core import tensors\n"
        "from pipeline.model import model\n"
        "from pipeline.training import loop as training, step\n"
        "calls = {'episodes': [], 'saves': 0}\n"
        "sample, train, save = step.sample_grouped_episode, training.train_model, model.Model.save\n"
        "def record_sample(*args):\n"
        "    items = sample(*args); calls['episodes'].append(str(items)); return items\n"
        "def record_train(model, *args):\n"
        "    curve = train(model, *args)\n"
        "    calls['weights'] = tensors.hash_serialized_tensors(model.state_dict()); return curve\n"
        "def record_save(*args):\n"
        "    save(*args); calls['saves'] += 1\n"
        "step.sample_grouped_episode, training.train_model = record_sample, record_train\n"
        "model.Model.save = record_save\n"
        "runpy.run_module('stages.train', run_name='__main__')\n"
        "json.dump(calls, open('rank' + os.environ['RANK'] + '.json', 'w'))\n"
    )
    project.env |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(project.directory)}
    project.run(f"torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {find_free_port()} {spy}")
    first, second = project.read_json("rank0.json"), project.read_json("rank1.json")
    assert len({*first["episodes"], *second["episodes"]}) == 80
    assert first["weights"] == second["weights"]
    assert (first["saves"], second["saves"]) == (1, 0)

    project.run("dvc commit --force train")
    assert project.run_and_list_stages("dvc repro evaluate") == ["evaluate"]
    assert project.read_json("results/evaluate/metrics.json")["5way_1shot"]["accuracy"] > 0.6
    assert sorted(run.data.tags["processes"] for run in project.list_runs()) == ["1", "2"]


def test_two_nodes_shard_embedding_without_a_shared_directory(tmp_path):
    photos, nodes = (
        create_photo_directory(tmp_path / "photos", range(12), 3),
        [tmp_path / "first", tmp_path / "second"],
    )
    (tmp_path / "table.csv").write_text(
        "label,a,b\n" + "".join(f"class {n},{n},{n % 3}\n" for n in range(12))
    )
    create_project(nodes[0], None, photos, tmp_path / "table.csv")
    encoder = str(create_timm_directory(tmp_path / "timm"))
    first, second = (Project(node, GLOO_SOCKET_IFNAME="lo", FEWSHOT_CACHE=f"{node}-cache") for node in nodes)
    first.set_params({"model.encoder": encoder, "zero_shot.encoder": encoder})
    first.run("dvc repro episodes")
    shutil.copytree(*nodes)

    def run_on_both_nodes(stage):
        command = f"torchrun --nnodes 2 --master-addr 127.0.0.1 --master-port {find_free_port()} --node-rank"
        process = second.start(f"{command} 1 -m stages.{stage}")
        first.run(f"{command} 0 -m stages.{stage}")
        assert process.wait(60) == 0

    run_on_both_nodes("train")
    for node in nodes:
        with closing(sqlite3.connect(f"{node}-cache/embeddings.sqlite")) as cache:
            assert cache.execute("SELECT count(*) FROM vectors").fetchone() == (18,)
    run_on_both_nodes("features own")
    assert not (second / "results/model").exists() and not (second / "data/features").exists()
    outputs = [first / "results/model/classes.safetensors", first / "data/features/own/features.safetensors"]
    distributed_outputs = [path.read_bytes() for path in outputs]
    first.run("dvc repro train features")
    assert [path.read_bytes() for path in outputs] == distributed_outputs
