"""Layout detection in `read_labeled_files`: class directories, splits and label tables."""

import os
import unicodedata

import pytest
from helpers import create_photo, encode_image
from layout_helpers import LABELS_CSV, UNSPLIT_DATASET, create_files, read_as_text

from pipeline.core.errors import InputError
from pipeline.data.hashes import FileHashCache
from pipeline.data.layouts.reader import read_labeled_files

SPLIT_DATASET = "train: a=1.jpg b=2.jpg | test: a=3.jpg"
ONE_HOT_HEADER = "filename, a, b\n"
TEST_CSV = "filename,label\n3.jpg,a"


@pytest.mark.parametrize(
    ("files", "expected", "expected_note"),
    [
        ("images/a/1.jpg images/b/2.jpg cover.png", UNSPLIT_DATASET, "1 image with no label: cover.png"),
        (
            "set/set/a/1.jpg set/set/b/2.jpg __MACOSX/set/x.jpg docs/paper.pdf",
            UNSPLIT_DATASET,
            "Descended into set/",
        ),
        ("train/a/1.jpg train/b/2.jpg test/3.jpg", UNSPLIT_DATASET, "test/ has no labels and is excluded"),
        ("train/a/1.jpg train/b/2.jpg test/test/3.jpg val/", UNSPLIT_DATASET, "test/ has no labels"),
        ("train/a/1.jpg train/b/2.jpg test/unknown/3.jpg", UNSPLIT_DATASET, "test/ has no labels"),
        ("a/1.jpg b/2.jpg Unlabeled/3.jpg notebooks/x.ipynb", UNSPLIT_DATASET, "Unlabeled/ has no labels"),
        (
            "x/Training/a/1.jpg x/Training/b/2.jpg x/Testing/a/3.jpg",
            SPLIT_DATASET,
            "3 images (train 2, test 1)",
        ),
        ("training_set/a/1.jpg training_set/b/2.jpg testSet/a/3.jpg testSet/b/", SPLIT_DATASET, "2 classes"),
        (
            "s_train/s_train/a/1.jpg s_train/s_train/b/2.jpg s_test/a/3.jpg s_pred/4.jpg",
            SPLIT_DATASET,
            "s_pred/ has",
        ),
        ("train/w/a/1.jpg train/w/b/2.jpg test/w/a/3.jpg", SPLIT_DATASET, "Descended into w/"),
        ("train/a/1.jpg train/b/2.jpg test/a/batch/3.jpg", SPLIT_DATASET, "2 classes"),
        ("bus/1.jpg train/2.jpg", "train: bus=1.jpg train=2.jpg", "2 classes, 2 images, no split"),
        ("control/1.jpg test/2.jpg", "train: control=1.jpg test=2.jpg", "test/ is read as a class"),
        ("test+tube/1.jpg toy+train/2.jpg", "train: test tube=1.jpg toy train=2.jpg", "2 classes"),
        (
            "a/1.jpg a/1.MOV b/2.jpg b/2.jpg:Zone.Identifier b/x.lnk p.pdf",
            UNSPLIT_DATASET,
            "1.MOV, b/2.jpg:Zone",
        ),
        (
            "a/1.jpg b/2.jpg labels.xlsx",
            UNSPLIT_DATASET,
            'labels.xlsx: to use a spreadsheet, save it as "CSV',
        ),
        ("a/1.jpg b/2.jpg c/ d/clip.mp4", UNSPLIT_DATASET, "No images yet in c, d"),
        ("a/x/1.jpg a/y/3.jpg b/2.jpg", "train: a=1.jpg,3.jpg b=2.jpg", "`nested=True` each is a class"),
        ("a/1.jpg A/2.jpg", "train: A=2.jpg a=1.jpg", "nearly identical"),
    ],
)
def test_directory_layout_yields_labels_splits_and_summary(tmp_path, capsys, files, expected, expected_note):
    assert read_as_text(create_files(tmp_path, files)) == expected
    [line] = capsys.readouterr().err.splitlines()
    assert expected_note in line


def test_nested_labels_are_relative_paths_without_split_names(tmp_path):
    create_files(tmp_path, "a/x/1.jpg a/y/2.jpg b/test/3.jpg b/train/4.jpg")
    assert read_as_text(tmp_path, nested=True) == "train: a/x=1.jpg a/y=2.jpg b=3.jpg,4.jpg"


def test_file_with_unknown_extension_is_classified_by_signature(tmp_path):
    create_files(tmp_path, "a/LICENSE a/damaged.jpg a/x.heic")
    for image_format in ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP"):
        (tmp_path / "a" / f"{image_format}.1").write_bytes(encode_image(create_photo(0, 0), image_format))
    (tmp_path / "a/scan").write_bytes(bytes(128) + b"DICM")
    os.mkfifo(tmp_path / "a/pipe")
    assert (
        read_as_text(tmp_path)
        == "train: a=BMP.1,GIF.1,JPEG.1,PNG.1,PPM.1,TIFF.1,WEBP.1,damaged.jpg,scan,x.heic"
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufefffilename,label\r\n1.jpg,a\r\n\r\nmy 2.jpg,b",
        "Label;Filename;\na;1.jpg;\n;;\nb;my 2.jpg;",
        'filename, label\n"1.jpg", "a" \nmy 2.jpg,b',
        "Fruit, by Ann, 2024\nExported\ttoday\n\nFile Name\tClass\n1.jpg\ta\nmy 2.jpg\tb\nTotal\t2",
        "Labels,by Ann\nfilename,class\n1.jpg,a\nmy 2.jpg,b",
        "id,has_fruit\n1,a\nmy 2,b",
        "Image,Id\n1.JPG,a\nMy 2.jpg,b",
        ",path,class_id,class_name\n0,C:\\Users\\ann\\1.jpg,0,a\n1,/kaggle/input/x/my 2.jpg,1,b",
        "filename, a, b, Unlabeled\n1.jpg, 1, 0, 0\nmy 2.jpg, 0, 1, 0\n3.jpg, 0, 0, 1\nTotal,1,1,1",
        "image,a,b\n1,1.0,0.0\nmy 2,0e+00,1e+00",
        "image;a;b\n1;x;\nmy 2;;X",
        "annotation_id,annotator,choice,id,image\n7,1,a,3,/data/upload/1/5f0c9a1e-1.jpg\n"
        '8,1,"{""choices"": [""b""]}",1,/data/upload/1/00c0ffee-my_2.jpg\n'
        "9,1,,2,/data/upload/1/0badcafe-3.jpg",
        "image,choice\n/data/local-files/?d=x/1.jpg,a\nhttps://example.org/my%202.jpg?sign=1,b",
    ],
)
def test_label_table_is_read_in_spreadsheet_and_export_formats(tmp_path, text):
    create_files(tmp_path, "images/1.jpg images/my+2.jpg images/3.jpg", {"export.csv": text})
    assert read_as_text(tmp_path) == read_as_text(tmp_path / "export.csv") == "train: a=1.jpg b=my 2.jpg"


@pytest.mark.parametrize(
    ("files", "tables", "expected", "expected_note"),
    [
        (
            "train/1.jpg train/2.jpg test/1.jpg",
            {
                "train.csv": "id,kind\n1,a\n2,b",
                "test.csv": "id,site\n1,x",
                "sample_submission.csv": LABELS_CSV,
            },
            UNSPLIT_DATASET,
            "sample_submission.csv, test.csv",
        ),
        (
            "train/1.jpg train/2.jpg test/3.jpg",
            {
                "train/_classes.csv": ONE_HOT_HEADER + "1.jpg, 1, 0\n2.jpg, 0, 1",
                "test/_classes.csv": ONE_HOT_HEADER + "3.jpg, 1, 0",
            },
            SPLIT_DATASET,
            "a column for each class",
        ),
        (
            "train/x/1.jpg train/x/2.jpg train/y/3.jpg",
            {
                "train/metadata.jsonl": "\n".join(
                    f'{{"file_name": "{n}.jpg", "label": {n % 2}}}' for n in (1, 2, 3)
                )
            },
            "train: 0=2.jpg 1=1.jpg,3.jpg",
            "train/metadata.jsonl (column label)",
        ),
        (
            "images/1.jpg images/2.jpg images/3.jpg",
            {"s/train.csv": LABELS_CSV, "s/test.csv": TEST_CSV},
            SPLIT_DATASET,
            "s/",
        ),
        (
            "1.jpg 2.jpg 3.jpg",
            {"x.csv": "file,class,Split\n1,a,train\n2,b,train\n3,a,TEST"},
            SPLIT_DATASET,
            "x.csv",
        ),
        (
            "train/1.jpg train/2.jpg test/3.jpg",
            {"labels.csv": LABELS_CSV + "\n3.jpg,a"},
            SPLIT_DATASET,
            "test 1",
        ),
        ("train/a/1.jpg train/b/2.jpg test/3.jpg", {"test.csv": TEST_CSV}, SPLIT_DATASET, "test.csv"),
        (
            "a/1.jpg b/1.jpg",
            {"labels.csv": "file,label\n1.jpg,a\n1.jpg,b"},
            "train: a=1.jpg b=1.jpg",
            "Labels from labels.csv (column label)",
        ),
        (
            "train/p/1.jpg train/q/2.jpg test/3.jpg",
            {"train/metadata.csv": LABELS_CSV, "test/metadata.csv": TEST_CSV},
            SPLIT_DATASET,
            "Labels from train/metadata.csv, test/metadata.csv",
        ),
        ("1.jpg 2.jpg 3.jpg", {"labels.csv": LABELS_CSV}, UNSPLIT_DATASET, "1 image with no label: 3.jpg"),
        (
            "1.jpg 2.jpg",
            {"x.csv": "file,text,target\n1,1,0\n2,0,1"},
            "train: target=2.jpg text=1.jpg",
            "a column for each class",
        ),
        (
            "a/1.jpg b/2.jpg",
            {"notes.csv": "file,class\n1.jpg,0\n2.jpg,1"},
            UNSPLIT_DATASET,
            "use the table notes.csv",
        ),
        (
            "a/1.jpg b/2.jpg",
            {"metadata.csv": "file_name,text\n1.jpg,x"},
            UNSPLIT_DATASET,
            "metadata.csv has no column",
        ),
        (
            "a/1.jpg b/2.jpg",
            {"labels.csv": "path,label,probability\na/1.jpg,b,1"},
            UNSPLIT_DATASET,
            "predictions",
        ),
        (
            "a/1.jpg b/2.jpg",
            {"labels.csv": "ClassId,Name\na,Apple\nb,Bean"},
            UNSPLIT_DATASET,
            "Not used: labels.csv",
        ),
        (
            "é.jpg",
            {"x.csv": unicodedata.normalize("NFD", "file,label\né.jpg,é")},
            "train: é=é.jpg",
            "1 class, 1 image",
        ),
    ],
)
def test_directory_with_tables_selects_the_label_source(
    tmp_path, capsys, files, tables, expected, expected_note
):
    assert read_as_text(create_files(tmp_path, files, tables)) == expected
    [line] = capsys.readouterr().err.splitlines()
    assert expected_note in line


@pytest.mark.parametrize(
    ("files", "tables", "message"),
    [
        ("a.zip b.zip", {}, "a.zip, b.zip.*unzip"),
        ("images/1.jpg labels.xlsx", {}, "no labels.*labels.xlsx.*CSV"),
        ("fruit/1.jpg labels.xlsx", {}, "only one directory.*labels.xlsx.*CSV"),
        ("fruit/1.jpg", {"labels.csv": "id,label\n7,a"}, "only one directory.*labels.csv matches no image"),
        ("train/1.jpg test/2.jpg", {}, "train have no labels"),
        ("images_1/1.jpg images_2/2.jpg", {}, "no labeled images"),
        ("train/a/1.jpg val/a/2.jpg validation/a/3.jpg", {}, "val/ and validation/"),
        ("a/1.jpg b/2.jpg test/a/3.jpg", {}, "split directory test/"),
        ("images/a/1.jpg thumbnails/a/1.png", {}, "images seems to contain the classes"),
        ("a/1.jpg b/2.jpg 3.jpg", {}, "in no class.*3.jpg"),
        ("", {"a/1.jpg": "same", "b/2.jpg": "same"}, r"two labels.*1.jpg \(a\) and .*2.jpg \(b\)"),
        ("1.jpg 2.jpg", {"labels.csv": LABELS_CSV + "\n2.jpg,c"}, r"two labels.*\(b\) and .*\(c\)"),
        (
            "1.jpg 2.jpg 3.jpg",
            {"train.csv": LABELS_CSV, "val.csv": TEST_CSV, "valid.csv": TEST_CSV},
            "val.csv, valid",
        ),
        ("1.jpg 2.jpg", {"x.csv": LABELS_CSV, "y.csv": LABELS_CSV}, "x.csv, y.csv"),
        ("p/1.jpg p/2.jpg q/3.jpg", {"x.csv": LABELS_CSV + "\n3.jpg,a"}, "x.csv and the directories"),
        ("p/1.jpg q/1.jpg 2.jpg", {"labels.csv": LABELS_CSV}, r"line 2, 1.jpg: 2 files .*p/1.jpg, q/1.jpg"),
        ("p/1.jpg q/2.jpg", {"labels.csv": "filename,label\nq/1.jpg,a"}, "q/1.jpg: 0 files"),
        ("1.jpg 2.jpg", {"labels.csv": "1.jpg,a\n2.jpg,b"}, "no header"),
        (
            "1.jpg 2.jpg",
            {"labels.csv": "filename,label\n1.jpg,a\n2.jpg,"},
            "without a filename or a label.*line 3",
        ),
        (
            "1.jpg 2.jpg",
            {"_classes.csv": ONE_HOT_HEADER + "1.jpg, 1, 0\n2.jpg, 1, 1"},
            "line 3: .*labels a, b",
        ),
        ("1.jpg", {"x.csv": "image,target,diagnosis\n1,0,a"}, "several columns.*target, diagnosis"),
        ("p/1.jpg q/2.jpg", {"train.csv": "image,age,site\n1,30,a"}, "no column of labels"),
        ("1.jpg 2.jpg", {"x.csv": "file,label,split\n1,a,train\n2,b,tset"}, "line 3: the split 'tset'"),
    ],
)
def test_ambiguous_or_invalid_layout_is_rejected(tmp_path, files, tables, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        read_labeled_files(create_files(tmp_path, files, tables))


@pytest.mark.parametrize(("name", "message"), [("x.xlsx", "spreadsheet.*CSV UTF-8"), ("x.zip", "unzip")])
def test_spreadsheet_or_archive_is_rejected_with_a_hint(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read_labeled_files(create_files(tmp_path, name) / name)


def test_duplicate_images_are_dropped_and_label_table_is_hashed(tmp_path, monkeypatch):
    create_files(
        tmp_path, "", {"images/1.jpg": "same", "images/2.jpg": "same", "s/x.csv": "id,label\n2,a\n1,a"}
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    dataset = read_labeled_files("~/s/x.csv", hashes := FileHashCache())
    assert dataset.merge_splits() == {"a": [f"{tmp_path}/images/1.jpg"]} == {"a": list(dataset.hashes)}
    assert f"{tmp_path}/s/x.csv" in hashes.requested_paths
