"""DataFrames and Hugging Face data sets as examples and queries."""

import datasets
import numpy as np
import pandas
import pytest
from classifier_helpers import create_photos, create_pixel_model

import pipeline
from pipeline import Classifier, InputError
from pipeline.api.inputs import convert_labeled_data

IMAGES = create_photos(0, 4) + create_photos(1, 4)
LABELS = ["cat"] * 4 + ["dog"] * 4
PATIENTS = [1, 1, 2, 2, 3, 3, 4, 4]


@pytest.fixture(scope="module")
def classifier():
    return Classifier((IMAGES, LABELS), create_pixel_model())


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for index, image in enumerate(IMAGES):
        image.save(directory / f"{index}.png")
    return sorted(directory.iterdir())


def create_dataset(images=IMAGES, targets=(1,) * 4 + (0,) * 4):
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=["dog", "cat"]))
    return datasets.Dataset.from_dict({"img": images, "label": targets}, features)


def read_columns(data, field, **options):
    return [[getattr(item, field) for item in part.items] for part in convert_labeled_data(data, **options)]


def test_dataframe_of_paths_images_or_arrays_matches_a_pair(classifier, paths):
    for cells in (paths, list(map(str, paths)), IMAGES, list(map(np.asarray, IMAGES))):
        table = pandas.DataFrame({"id": range(8), "scan": cells, "Species": LABELS}, index=range(9, 1, -1))
        probabilities = Classifier(table, classifier.model).predict_proba(table)
        assert (probabilities == classifier.predict_proba(IMAGES)).all()


def test_dataframe_matches_the_same_table_as_a_file(classifier, paths):
    table = pandas.DataFrame({"path": paths, "label": LABELS, "patient_id": PATIENTS})
    table.to_csv(csv_path := paths[0].with_name("labels.csv"), index=False)
    [result] = pipeline.evaluate(table, classifier.model)
    assert [result] == pipeline.evaluate(csv_path, classifier.model)
    assert [result] != pipeline.evaluate(table, classifier.model, groups="none")


def test_images_in_memory_outrank_a_filename_column(classifier):
    table = pandas.DataFrame({"file_name": ["missing.jpg"] * 8, "image": IMAGES})
    assert [prediction.label for prediction in classifier.predict(table)] == LABELS


@pytest.mark.parametrize(
    ("groups", "expected"),
    [("auto", [*"1122334", ""]), ("none", [""] * 8), ("site", [*"xyxyxyxy"]), (range(8), [*"01234567"])],
)
def test_groups_come_from_a_column_or_a_list(groups, expected):
    table = pandas.DataFrame({"image": IMAGES, "label": LABELS, "patient": [*PATIENTS[:7], None]})
    assert read_columns(table.assign(site=[*"xyxyxyxy"]), "group", groups=groups) == [expected, []]


def test_integer_categorical_and_one_hot_labels_are_read():
    table = pandas.DataFrame({"image": IMAGES[2:6]})
    assert read_columns(table.assign(label=[2, 2, 10, 10]), "label")[0] == [2, 2, 10, 10]
    assert read_columns(table.assign(label=pandas.Categorical(LABELS[2:6])), "label")[0] == LABELS[2:6]
    assert read_columns(table.join(pandas.get_dummies(LABELS[2:6])), "label")[0] == LABELS[2:6]


def test_split_column_separates_the_test_images():
    table = pandas.DataFrame({"image": IMAGES, "label": [*LABELS[:7], None], "split": ["train", "test"] * 4})
    assert read_columns(table, "path") == [[f"image {i}" for i in rows] for rows in ([0, 2, 4, 6], [1, 3, 5])]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"image": [], "label": []}, {}, "DataFrame has no rows"),
        ({"image": IMAGES}, {}, "DataFrame has no column of labels"),
        ({"label": LABELS, "age": PATIENTS}, {}, "no column that refers to images"),
        ({"image": IMAGES, "label": [*LABELS[:7], None]}, {}, "no label in row 7"),
        ({"image": [None, *IMAGES[1:]], "label": LABELS}, {}, "no image or no label in row 0"),
        ({"image": IMAGES, "label": [["a", "b"]] * 8}, {}, "multi-label data is not supported"),
        ({"image": IMAGES, "label": LABELS}, {"groups": "site"}, "groups='site' must be .* image, label"),
        ({"image": IMAGES, "label": LABELS}, {"groups": [1]}, "8 images and 1 groups"),
        ({"image": IMAGES, "label": LABELS, "split": ["train", "x"] * 4}, {}, "row 1: the split 'x'"),
    ],
)
def test_invalid_dataframe_raises_its_own_message(columns, options, message):
    with pytest.raises(InputError, match=message):
        convert_labeled_data(pandas.DataFrame(columns), **options)


@pytest.mark.parametrize(
    "convert",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.with_format("torch"),
        lambda dataset: dataset.to_iterable_dataset(),
        lambda dataset: dataset.with_transform(lambda batch: batch),
    ],
)
def test_hugging_face_dataset_supplies_images_and_class_names(classifier, convert):
    dataset = convert(create_dataset())
    fitted = Classifier(dataset, classifier.model)
    assert fitted.labels == ["cat", "dog"]
    assert (fitted.predict_proba(dataset) == classifier.predict_proba(IMAGES)).all()


def test_hugging_face_dataset_of_files_keeps_paths_and_groups(classifier, paths):
    dataset = create_dataset(list(map(str, paths))).add_column("patient", PATIENTS)
    assert [prediction.path for prediction in classifier.predict(dataset)] == list(map(str, paths))
    assert read_columns(dataset, "group")[0] == list(map(str, PATIENTS))
    assert dataset.features["img"].decode


def test_unlabeled_hugging_face_dataset_is_valid_only_as_queries(classifier):
    dataset = create_dataset(targets=[-1] * 8)
    assert [prediction.label for prediction in classifier.predict(dataset)] == LABELS
    with pytest.raises(InputError, match="no label in row 0"):
        Classifier(dataset, classifier.model)


def test_dataset_dict_is_not_read_as_a_mapping_of_classes(classifier):
    with pytest.raises(InputError, match=r"splits train, test; pass one of them, such as dataset\['train'\]"):
        Classifier(datasets.DatasetDict(train=create_dataset(), test=create_dataset()), classifier.model)
