import csv
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import create_textured_photo
from web_helpers import create_unlabeled_images, open_label_file, read_labels

from pipeline import InputError
from pipeline.data.layouts.reader import read_labeled_files
from pipeline.web.label_file import Decision, LabelFile

CAT, DOG, FOX = (f"images/{label}_0.png" for label in ("cat", "dog", "fox"))


@pytest.fixture(autouse=True)
def write_images(tmp_path):
    create_unlabeled_images(tmp_path, 4)


def write_labels(file, labels):
    with file.lock():
        file.write({name: Decision(label) for name, label in labels.items()})


def read_as_dataset(table):
    classes = read_labeled_files(table).merge_splits()
    return {os.path.basename(path): label for label, paths in classes.items() for path in paths}


@pytest.mark.parametrize(
    "table", ["labels.csv", "images/labels.tsv", "other/new/labels.csv", "link/labels.csv"]
)
def test_table_is_a_label_table_wherever_it_lies(tmp_path, table):
    (tmp_path / "deep/target").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep/target")
    file = open_label_file(tmp_path, table)
    write_labels(file, {file.names[0]: "cat", file.names[4]: "dog"})
    assert read_as_dataset(tmp_path / table) == {"cat_0.png": "cat", "dog_0.png": "dog"}
    assert str(tmp_path) not in (tmp_path / table).read_text()


def test_write_changes_only_the_edited_cells_of_an_excel_file(tmp_path):
    create_textured_photo(5, 0).save(tmp_path / "outside.png")
    original = (
        "\ufeffShop survey;;;\r\nNotes;Class;File name;Split\r\n"
        '"two\r\nlines; quoted";cat;images\\cat_0.png;val\r\n'
        ";;;\r\n007;kiwi;outside.png;train\r\n 1,50 ;kiwi;gone.png;train\r\nto do;;dog_0;train"
    ).encode()
    (tmp_path / "labels.csv").write_bytes(original)
    (tmp_path / "labels.csv").chmod(0o600)
    file = open_label_file(tmp_path)
    assert file.get_labels() == {CAT: "cat", "outside.png": "kiwi", "gone.png": "kiwi"}
    write_labels(file, {CAT: "lynx", DOG: "dog", FOX: "a;b"})
    expected = original.replace(b";cat;", b";lynx;").replace(b";;dog_0", b";dog;dog_0")
    assert (tmp_path / "labels.csv").read_bytes() == expected + b'\r\n;"a;b";images/fox_0.png;train\r\n'
    write_labels(file, {CAT: "cat", DOG: None, FOX: None})
    assert (tmp_path / "labels.csv").read_bytes() == original + b"\r\n"
    assert (tmp_path / "labels.csv").stat().st_mode & 0o777 == 0o600


def test_write_keeps_the_columns_of_a_table_without_rows(tmp_path):
    (tmp_path / "labels.csv").write_text("notes;label;filename\n")
    write_labels(open_label_file(tmp_path), {CAT: "cat"})
    assert (tmp_path / "labels.csv").read_text() == f"notes;label;filename\n;cat;{CAT}\n"


def test_write_updates_every_row_of_an_image(tmp_path):
    (tmp_path / "labels.csv").write_text(f"path,label\n{CAT},a\n{tmp_path / CAT},a\n")
    write_labels(open_label_file(tmp_path), {CAT: "b"})
    assert list(read_labels(tmp_path).values()) == ["b", "b"]


def test_names_and_labels_round_trip_and_are_never_formulas(tmp_path):
    labels = {"=1+1.png": "=cmd|' /C calc'!A0", " a,b.png": '["x"]', '-"é".png': "-1", "a\nb.png": "N/A, 7"}
    for index, name in enumerate(labels):
        create_textured_photo(9, index).save(tmp_path / name)
    write_labels(LabelFile(tmp_path / "labels.csv", [str(tmp_path / name) for name in labels]), labels)
    assert read_as_dataset(tmp_path / "labels.csv") == labels
    with (tmp_path / "labels.csv").open(encoding="utf-8") as file:
        assert [cell for row in csv.reader(file) for cell in row if cell[0] in "=+-@"] == ["-1"]


def test_images_whose_names_a_table_cannot_hold_are_excluded(tmp_path, capsys):
    (path := tmp_path / "back\\slash.png").touch()
    assert LabelFile(tmp_path / "labels.csv", [str(path), str(tmp_path / CAT)] * 2).names == [CAT]
    assert "rename them" in capsys.readouterr().err


def test_concurrent_writers_lose_no_row(tmp_path):
    files = [open_label_file(tmp_path) for _ in range(3)]
    names = files[0].names
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda index: write_labels(files[index % 3], {names[index]: "a"}), range(len(names))))
    assert sorted(read_labels(tmp_path)) == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\nimages/cat_0.png,caf\xe9\n", "CSV UTF-8"),
        (b"path,cat,dog\nimages/cat_0.png,1,0\n", "a column for each class"),
        (b'path,label\nimages/cat_0.png,"cat\n', "line 2: unexpected end of data"),
        (b"month,revenue\nMay,10\n", "no column that refers to images"),
    ],
)
def test_unsupported_table_is_refused_and_unchanged(tmp_path, content, message):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_label_file(tmp_path)
    assert (tmp_path / "labels.csv").read_bytes() == content


def test_invalid_arguments_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"must be a \.csv or \.tsv file"):
        open_label_file(tmp_path, CAT)
    with pytest.raises(InputError, match="--groups must be auto, none or a column"):
        open_label_file(tmp_path, groups="patient")
