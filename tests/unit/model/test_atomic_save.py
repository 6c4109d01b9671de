"""Replacing a model directory leaves the old or the new version, wherever the writer or the reader is."""

import errno
import itertools
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from fixture_inputs import RELEASE_DIRECTORY, copy_fixture, generate_images

from pipeline import Classifier, InputError
from pipeline.core import io
from pipeline.model.storage import has_head, read_model_files, write_model_files

CLASSIFIER_FILES = {"config.json", "model.safetensors", "classes.json", "classes.safetensors"}
READ_CALLS = {"open", "read", "fromfile", "stat"}
WRITE_CALLS = {"open", "write", "flush", "fsync", "replace", "rename", "unlink", "mkdir", "rmdir", "flock"}
# Every file differs between these, and the new version has one that the old lacks and lacks two that it has.
OLD = {"model.safetensors": b"old weights", "classes.json": b"old labels", "classes.safetensors": b"old head"}
NEW = {"model.safetensors": b"new weights", "seen.safetensors": b"new hashes"}
NEXT = {name: b"next" for name in OLD}
START_STATES = ("absent", "format 3", "format 4", "committed but not renamed")

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning", "ignore::ResourceWarning")


@contextmanager
def intercept_calls(names, callback):
    """Call `callback(step)` before and after each call of a built-in function with one of these names."""
    steps = itertools.count()

    def handle_event(frame, event, function):
        if event.startswith("c_") and function.__name__ in names:
            callback(next(steps))

    sys.setprofile(handle_event)
    try:
        yield
    finally:
        sys.setprofile(None)


def run_with_action_at(step, names, action, operation):
    """Run `operation`, with `action` at one step. Return whether that step was reached."""
    reached = []

    def run_action(current_step):
        if current_step == step:
            reached.append(True)
            action()

    with suppress(KeyboardInterrupt), intercept_calls(names, run_action):
        operation()
    return bool(reached)


def raise_interrupt():
    raise KeyboardInterrupt


def run_with_interrupt_at(step, operation):
    return run_with_action_at(step, WRITE_CALLS, raise_interrupt, operation)


def run_with_sigkill_at(step, operation):
    if not (process_id := os.fork()):
        exit_code = 1
        try:
            run_with_action_at(step, WRITE_CALLS, lambda: signal.raise_signal(signal.SIGKILL), operation)
            exit_code = 0
        finally:
            os._exit(exit_code)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    assert exit_code in (0, -signal.SIGKILL)
    return bool(exit_code)


def write_version(directory, contents):
    write_model_files(directory, {"format": 4, "preparation": {}}, contents, None)


def read_version(directory):
    if not (directory / "config.json").exists():
        return None
    contents = read_model_files(directory).contents
    assert has_head(directory) == ("classes.json" in contents)
    return contents


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def create_start_state(state, directory):
    """Return the version that the directory then holds."""
    if state == "absent":
        return None
    if state == "format 3":
        directory.mkdir()
        for name, content in (OLD | {"config.json": b'{"format": 3, "preparation": {}}'}).items():
            (directory / name).write_bytes(content)
        return OLD
    write_version(directory, OLD)
    if state == "committed but not renamed":
        for name, checksum in read_model_files(directory).config["checksums"].items():
            if name in OLD:
                (directory / name).rename(directory / f".partial-{checksum}-{name}")
                (directory / name).write_bytes(b"even older")
    return OLD


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    """Keep it as a step, but do not wait for the disk thousands of times."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: os.write(descriptor, b""))


@pytest.mark.parametrize("state", START_STATES)
@pytest.mark.parametrize(
    "stop_at", [run_with_interrupt_at, pytest.param(run_with_sigkill_at, marks=pytest.mark.slow)]
)
def test_save_stopped_at_any_step_leaves_old_or_new_version(stop_at, state, tmp_path):
    outcomes = []
    for step in itertools.count():
        directory = tmp_path / str(step)
        old = create_start_state(state, directory)
        was_stopped = stop_at(step, lambda directory=directory: write_version(directory, NEW))
        outcomes.append([old, NEW].index(read_version(directory)))
        write_version(directory, NEXT)
        assert read_version(directory) == NEXT and set(os.listdir(directory)) == CLASSIFIER_FILES
        if not was_stopped:
            break
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 20 and outcomes.count(1) > 5


@pytest.mark.slow
def test_add_killed_at_any_step_leaves_a_loadable_classifier(tmp_path):
    old = Classifier.load(RELEASE_DIRECTORY / "ridge", "cpu")
    new = Classifier.load(RELEASE_DIRECTORY / "ridge", "cpu").add("fig", generate_images("photos", 20, 3))
    for step in itertools.count():
        directory = copy_fixture("ridge", tmp_path / str(step))
        was_killed = run_with_sigkill_at(step, lambda directory=directory: new.save(directory))
        assert repr(Classifier.load(directory)) in ((repr(old), repr(new)) if was_killed else (repr(new),))
        if not was_killed:
            break


@pytest.mark.parametrize("state", START_STATES)
def test_read_at_any_step_of_a_save_returns_old_or_new_version(state, tmp_path):
    old, versions = create_start_state(state, tmp_path / "model"), []
    with intercept_calls(WRITE_CALLS, lambda step: versions.append(read_version(tmp_path / "model"))):
        write_version(tmp_path / "model", NEW)
    assert [version for version, _ in itertools.groupby(versions)] == [old, NEW]


@pytest.mark.parametrize("state", START_STATES[1:])
def test_save_at_any_step_of_a_read_returns_old_or_new_version(state, tmp_path):
    for step in itertools.count():
        directory, versions = tmp_path / str(step), []
        create_start_state(state, directory)
        was_reached = run_with_action_at(
            step,
            READ_CALLS,
            lambda directory=directory: write_version(directory, NEW),
            lambda directory=directory, versions=versions: versions.append(read_model_files(directory)),
        )
        assert versions[0].contents in (OLD, NEW)
        if not was_reached:
            break
    assert step > 10


def test_full_disk_keeps_the_old_version_and_no_temporary_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_version(tmp_path, OLD)
    before = read_directory(tmp_path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_version(tmp_path, NEW)
    assert read_directory(tmp_path) == before


def test_one_of_several_concurrent_adds_is_saved_and_the_others_are_refused(tmp_path):
    directory, labels = copy_fixture("ridge", tmp_path / "shop"), ["fig", "lime", "pear"]
    barrier = threading.Barrier(len(labels), timeout=60)

    def add_class(label):
        classifier = Classifier.load(directory).add(label, generate_images("photos", len(label) + 20, 2))
        barrier.wait()
        try:
            classifier.save(directory)
        except InputError as error:
            assert "changed by another writer" in str(error)
            return None
        return label

    with ThreadPoolExecutor(len(labels)) as executor:
        [saved_label] = filter(None, executor.map(add_class, labels))
    assert set(Classifier.load(directory).labels) == {"apple", "kiwi", "plum", saved_label}


def test_second_writer_waits_for_the_lock(tmp_path):
    with io.lock_directory(tmp_path):
        writer = threading.Thread(target=write_version, args=(tmp_path, NEW))
        writer.start()
        writer.join(0.1)
        assert writer.is_alive() and not os.listdir(tmp_path)
    writer.join()
    assert read_version(tmp_path) == NEW


def test_revision_follows_own_saves_and_shallow_copies(tmp_path):
    directory = copy_fixture("ridge", tmp_path / "shop")
    classifier = Classifier.load(directory)
    classifier.save(directory)
    classifier.model.copy_without_names().save(directory)
    classifier.add("fig", generate_images("photos", 20, 2)).save(directory)
    Classifier.load(directory).add("lime", generate_images("photos", 21, 2)).save(directory)
    (tmp_path / "link").symlink_to(directory)
    for stale in (classifier, classifier.model.copy_without_names()):
        with pytest.raises(InputError, match="changed by another writer"):
            stale.save(tmp_path / "link")
    classifier.save(tmp_path / "elsewhere")
    shutil.rmtree(directory)
    classifier.save(directory)


@pytest.fixture
def windows_sharing_rules(monkeypatch):
    """A file that this process has open or mapped cannot be renamed, replaced or deleted."""
    if not (memory_maps := Path("/proc/self/maps")).exists():
        pytest.skip("listing memory maps needs Linux")

    def wrap_operation(operation):
        def run_unless_in_use(*paths, **options):
            in_use = {file.path for file in psutil.Process().open_files()}
            in_use |= {line.split(maxsplit=5)[-1] for line in memory_maps.read_text().splitlines()}
            if in_use & set(map(os.fspath, paths)):
                raise PermissionError(errno.EACCES, "The file is being used by another process")
            return operation(*paths, **options)

        return run_unless_in_use

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, wrap_operation(getattr(os, name)))
    monkeypatch.setattr(io, "IN_USE_TIMEOUT_SECONDS", 0)


@pytest.mark.slow
def test_loaded_classifier_saves_over_its_files_under_windows_rules(windows_sharing_rules, tmp_path):
    directory = copy_fixture("class-names", tmp_path / "shop")
    Classifier.load(directory).add("kiwi", generate_images("photos", 1, 1, start=10)).save(directory)
    assert "16 examples" in repr(Classifier.load(directory))
    assert set(os.listdir(directory)) == CLASSIFIER_FILES


@pytest.mark.slow
@pytest.mark.parametrize("open_name", sorted(CLASSIFIER_FILES))
def test_file_held_open_under_windows_rules_loses_no_version(open_name, windows_sharing_rules, tmp_path):
    write_version(tmp_path, OLD)
    with (tmp_path / open_name).open("rb"):
        if open_name == "config.json":
            with pytest.raises(PermissionError):
                write_version(tmp_path, NEW)
        else:
            write_version(tmp_path, NEW)
        assert read_version(tmp_path) == (OLD if open_name == "config.json" else NEW)
    write_version(tmp_path, NEXT)
    assert read_version(tmp_path) == NEXT and set(os.listdir(tmp_path)) == CLASSIFIER_FILES


def test_transient_sharing_violation_is_retried(tmp_path, monkeypatch):
    attempts, replace = itertools.count(), os.replace

    def fail_every_other_attempt(source, destination):
        if next(attempts) % 2 == 0:
            raise PermissionError
        replace(source, destination)

    monkeypatch.setattr(os, "replace", fail_every_other_attempt)
    write_version(tmp_path, OLD)
    assert read_version(tmp_path) == OLD and set(os.listdir(tmp_path)) == CLASSIFIER_FILES


def test_windows_lock_file_does_not_block_a_save(tmp_path, monkeypatch):
    import filelock  # noqa: F401  # it picks its backend by sys.platform on import

    monkeypatch.setattr(sys, "platform", "win32")
    for contents in (OLD, NEW):
        write_version(tmp_path, contents)
        assert read_version(tmp_path) == contents


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_save_does_not_write_through_cache_links(create_link, tmp_path):
    cache, directory = tmp_path / "cache", tmp_path / "model"
    write_version(cache, OLD)
    before = read_directory(cache)
    directory.mkdir()
    for name in before:
        create_link(directory / name, cache / name)
    assert read_version(directory) == OLD
    write_version(directory, NEXT)
    assert read_version(directory) == NEXT and read_directory(cache) == before


@pytest.mark.parametrize(
    "stop_at", [run_with_interrupt_at, pytest.param(run_with_sigkill_at, marks=pytest.mark.slow)]
)
def test_directory_replacement_deletes_nothing_before_the_new_one_is_in_place(stop_at, tmp_path):
    def replace_directory(directory):
        with io.write_directory_atomically(directory) as temporary_directory:
            (temporary_directory / "data").write_text("new")

    for step in itertools.count():
        directory = tmp_path / str(step) / "output"
        directory.mkdir(parents=True)
        (directory / "data").write_text("old")
        was_stopped = stop_at(step, lambda directory=directory: replace_directory(directory))
        assert all(name == "output" or name.startswith(".partial-") for name in os.listdir(directory.parent))
        if directory.exists():
            assert (directory / "data").read_text() in ("old", "new")
        else:
            assert stop_at is run_with_sigkill_at
            assert {path.read_text() for path in directory.parent.glob(".partial-*/*/data")} == {"old", "new"}
        if not was_stopped:
            break
    assert os.listdir(directory.parent) == ["output"] and (directory / "data").read_text() == "new"
