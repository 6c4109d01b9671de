"""`read_labeled_files` with symbolic links, and with mocked Windows paths."""

import ntpath
import os
import sys
from contextlib import nullcontext
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest
from layout_helpers import LABELS_CSV, UNSPLIT_DATASET, create_files, read_as_text

from pipeline.data.layouts.reader import get_dataset_directory, read_labeled_files


@pytest.mark.parametrize("keeps_extension", [False, True], ids=["dvc", "git-annex"])
def test_table_linked_into_a_cache_is_relative_to_the_link(tmp_path, keeps_extension):
    data = create_files(tmp_path / "data", "images/1.jpg images/2.jpg", {"labels.csv": LABELS_CSV})
    for index, path in enumerate([*data.glob("images/*"), data / "labels.csv"]):
        entry = tmp_path / f".cache/{index}/0a1b{path.suffix if keeps_extension else ''}"
        entry.parent.mkdir(parents=True)
        path.symlink_to(path.rename(entry))
    (tmp_path / "shortcut.csv").symlink_to("data/labels.csv")
    assert (
        read_as_text(data)
        == read_as_text(data / "labels.csv")
        == read_as_text(tmp_path / "shortcut.csv")
        == UNSPLIT_DATASET
    )
    assert (
        get_dataset_directory(data / "labels.csv") == get_dataset_directory(tmp_path / "shortcut.csv") == data
    )


@pytest.mark.parametrize("link_name", ["labels.csv", "current"])
def test_link_to_a_table_elsewhere_is_relative_to_the_target(tmp_path, link_name):
    data = create_files(tmp_path / "data", "1.jpg 2.jpg", {"labels.csv": LABELS_CSV})
    link = create_files(tmp_path / "project", "1.jpg") / link_name
    link.symlink_to(data / "labels.csv")
    assert read_labeled_files(link).merge_splits() == {"a": [f"{data}/1.jpg"], "b": [f"{data}/2.jpg"]}
    assert get_dataset_directory(link) == data


@pytest.fixture
def windows_drive(tmp_path, monkeypatch):
    """Present `tmp_path` to the reader as drive C:, with ntpath's rules."""

    def to_host_path(path):
        return tmp_path.joinpath(*PureWindowsPath(path).parts[1:])

    def redirect_path_argument(method):
        return lambda path, *args, **kwargs: method(to_host_path(path), *args, **kwargs)

    def scan_directory(path):
        return nullcontext(
            [
                SimpleNamespace(
                    name=entry.name,
                    path=ntpath.join(path, entry.name),
                    is_dir=entry.is_dir,
                    is_symlink=entry.is_symlink,
                )
                for entry in to_host_path(path).iterdir()
            ]
        )

    names = ("exists", "is_dir", "is_file", "is_symlink", "open", "stat")
    methods = {name: redirect_path_argument(getattr(Path, name)) for name in names} | {
        "resolve": lambda path: path
    }
    path_class = type("MockWindowsPath", (PureWindowsPath,), methods)
    file_functions = {
        "isfile": redirect_path_argument(os.path.isfile),
        "getsize": redirect_path_argument(os.path.getsize),
    }
    windows_os = SimpleNamespace(
        sep="\\", path=SimpleNamespace(**vars(ntpath) | file_functions), scandir=scan_directory
    )
    for name, module in list(sys.modules.items()):
        if name.startswith(("pipeline.data.layouts.", "pipeline.core.formatting")):
            monkeypatch.setattr(module, "os", windows_os, raising=False)
            monkeypatch.setattr(module, "Path", path_class, raising=False)
    monkeypatch.setattr("pipeline.data.layouts.reader.expand_user_path", path_class)
    return tmp_path


@pytest.mark.parametrize("source", [r"C:\set", r"C:\set\labels.csv"])
@pytest.mark.parametrize(
    "cells",
    [("train/p/1.jpg", r"train\q\1.jpg"), ("p/1", r"D:\old\q\1.jpg"), (r"C:\set\train\p\1.jpg", "q/1")],
)
def test_windows_table_paths_resolve_to_native_paths(windows_drive, capsys, source, cells):
    table = "filename,label\n{},a\n{},a\n3,a".format(*cells)
    create_files(
        windows_drive / "set", "train/p/1.jpg train/q/1.jpg train/q/2.jpg test/3.jpg", {"labels.csv": table}
    )
    dataset = read_labeled_files(source, hashes=str)
    assert dataset.splits == {
        "train": {"a": [r"C:\set\train\p\1.jpg", r"C:\set\train\q\1.jpg"]},
        "test": {"a": [r"C:\set\test\3.jpg"]},
    }
    assert dataset.groups == {r"C:\set\train\p\1.jpg": "p", r"C:\set\train\q\1.jpg": "q"}
    assert r"Excluded 1 image with no label: train\q\2.jpg" in capsys.readouterr().err


def test_windows_class_directories_yield_labels_and_groups(windows_drive):
    create_files(windows_drive / "set", "a/p/1.jpg a/q/2.jpg b/p/3.jpg b/p/3_mask.png")
    assert list(read_labeled_files(r"C:\set", hashes=str).groups.values()) == ["p", "q", "p"]
    assert list(read_labeled_files(r"C:\set", hashes=str, nested=True).merge_splits()) == [
        "a/p",
        "a/q",
        "b/p",
    ]
