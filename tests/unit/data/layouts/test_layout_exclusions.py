"""Files that `read_labeled_files` must not use as examples, and formats that it must reject by name."""

import pytest
from layout_helpers import UNSPLIT_DATASET, create_files, read_as_text

from pipeline.core.errors import InputError
from pipeline.data.layouts.reader import read_labeled_files

CLASS_FILES = "a/1.jpg b/2.jpg"


@pytest.mark.parametrize(
    ("files", "expected_path"),
    [
        ("a/images/1.jpg a/masks/x.png b/images/2.jpg b/masks/y.png", "a/masks/"),
        ("a/img/1.jpg a/lung+mask/mask_1.png b/img/2.jpg b/gt/2.png", "a/lung mask/"),
        ("images/a/1.jpg images/b/2.jpg masks/a/1.png masks/b/2.png", "masks/"),
        ("train/a/1.jpg train/b/2.jpg ground_truth/b/2_mask.png", "ground_truth/"),
        ("train/a/1.jpg train/b/2.jpg train_masks/b/2.png", "train_masks/"),
        (f"{CLASS_FILES} a/masks/1.png", "a/masks/"),
        (f"{CLASS_FILES} masks/1.png masks/2.png", "masks/"),
        (f"{CLASS_FILES} a/1_mask.png b/2_mask.png b/2_mask_1.png", "a/1_mask.png"),
    ],
)
def test_masks_are_excluded_and_reported(tmp_path, capsys, files, expected_path):
    assert read_as_text(create_files(tmp_path, files)) == UNSPLIT_DATASET
    assert f"Excluded segmentation masks: {expected_path}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "files",
    [
        "mask/1.png no_mask/1.jpg",
        "with_mask/1_mask.jpg without_mask/1.jpg",
        "face/1.jpg face_mask/1.jpg",
        "gloves/1.jpg masks/1.jpg train/1.jpg",
        "generated/1.png ground_truth/1.png",
        "GT/1.png Fiesta/1.jpg",
        "a/1_mask.jpg b/1.jpg",
    ],
)
def test_class_named_like_masks_is_kept(tmp_path, files):
    dataset = read_labeled_files(create_files(tmp_path, files))
    assert sorted(dataset.merge_splits()) == sorted(path.partition("/")[0] for path in files.split())


def test_label_table_overrides_mask_detection(tmp_path, capsys):
    create_files(tmp_path, "x/1.jpg x/1_mask.jpg", {"labels.csv": "filename,label\n1.jpg,a\n1_mask.jpg,b"})
    assert read_as_text(tmp_path) == "train: a=1.jpg b=1_mask.jpg"
    assert "Excluded" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "files",
    [
        "sorter/config.json sorter/model.safetensors sorter/classes.json",
        "sorter/v1/config.json sorter/v1/model.safetensors",
        "sorter/.partial-0a1b2c3d-model.safetensors",
        "sorter/v1/.partial-x/model.safetensors",
        "sorter/embeddings.parquet",
    ],
)
def test_saved_model_is_not_a_class(tmp_path, capsys, files):
    dataset = read_labeled_files(create_files(tmp_path, f"{CLASS_FILES} c/ {files}"))
    assert (list(dataset.merge_splits()), dataset.empty_classes) == (["a", "b"], ["c"])
    assert "saved models and binary data: sorter/" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "format_name"),
    [
        ("JPEGImages/1.jpg SegmentationClass/1.png Annotations/1.xml ImageSets/Main/x.txt", "Pascal VOC"),
        ("JPEGImages/1.jpg Visualization/1.jpg Annotations/1.xml", "Pascal VOC"),
        ("train/1.jpg train/1.xml valid/2.jpg valid/2.xml", "Pascal VOC"),
        ("train/images/1.jpg train/labels/1.txt valid/images/2.jpg valid/labels/2.txt data.yaml", "YOLO"),
        ("images/train/1.jpg images/val/2.jpg labels/train/1.txt", "YOLO"),
        ("train2017/1.jpg val2017/2.jpg annotations/instances_val2017.json", "COCO"),
        ("train/1.jpg train/_annotations.coco.json", "COCO"),
        ("train/0000.parquet test/0000.parquet", "Parquet"),
        ("data/train-0.parquet assets/figure.png", "Parquet"),
        ("dataset_dict.json train/data-0.arrow train/state.json", "Arrow"),
    ],
)
def test_unsupported_format_is_rejected_by_name(tmp_path, files, format_name):
    with pytest.raises(InputError, match=f"{format_name} .*not supported.*filename,label"):
        read_labeled_files(create_files(tmp_path, files))


def test_annotations_beside_supported_labels_are_ignored(tmp_path):
    assert (
        read_as_text(
            create_files(tmp_path / "x", "JPEGImages/a/1.jpg JPEGImages/b/2.jpg Annotations/a/1.xml")
        )
        == UNSPLIT_DATASET
    )
    tables = {"labels.csv": "id,label\n1,a\n2,b"}
    assert (
        read_as_text(
            create_files(tmp_path / "y", "JPEGImages/1.jpg JPEGImages/2.jpg Annotations/1.xml", tables)
        )
        == UNSPLIT_DATASET
    )


def test_negative_labels_are_excluded_and_reported(tmp_path, capsys):
    table = "ImageID,LabelName,Confidence\n1,a,1\n1,b,0\n2,b,1\n3,a,0.0"
    assert read_as_text(create_files(tmp_path, "1.jpg 2.jpg 3.jpg", {"labels.csv": table})) == UNSPLIT_DATASET
    assert "line 3, 5 of labels.csv: Confidence 0" in capsys.readouterr().err
