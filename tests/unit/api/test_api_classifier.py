"""`Classifier`: saving, adding examples, class names and invalid arguments."""

import shutil

import numpy as np
import pandas
import pytest
import torch
from classifier_helpers import create_examples, create_photos, create_pixel_model
from clips import create_clip_directory
from helpers import (
    create_drawing_directory,
    create_photo,
    create_photo_directory,
)

import pipeline
from pipeline import Classifier, InputError
from pipeline.api.resolution import resolve_model_name
from pipeline.methods import METHODS
from pipeline.model.loading import load_or_create_model
from pipeline.model.model import Model

QUERIES = [*create_photos(0, 1, 20), *create_photos(2, 1, 20), *create_photos(9, 1)]


@pytest.fixture
def classifier():
    return Classifier(
        {"a": create_photos(0, 4), "b": create_photos(1, 4), "c": create_photos(2, 2)}, create_pixel_model()
    )


@pytest.fixture(scope="module")
def clip_model(tmp_path_factory):
    directory, _ = create_clip_directory(tmp_path_factory.mktemp("clip") / "clip")
    return load_or_create_model(str(directory), torch.device("cpu")).model


@pytest.mark.parametrize("method", METHODS)
def test_loaded_classifier_gives_identical_predictions(method, tmp_path):
    original = Classifier({"a": create_photos(0, 3), "b": create_photos(1, 3)}, create_pixel_model(method))
    original.save(tmp_path / "classifier")
    loaded = Classifier.load(tmp_path / "classifier")
    assert loaded.predict(QUERIES, 2, unknown=0.1) == original.predict(QUERIES, 2, unknown=0.1)
    assert {path.suffix for path in (tmp_path / "classifier").iterdir()} == {".json", ".safetensors"}


def test_loaded_classifier_keeps_name_only_classes_without_the_text_tower(tmp_path, capsys):
    directory, _ = create_clip_directory(tmp_path / "clip")
    (create_photo_directory(tmp_path / "examples", [0, 1], 2) / "kiwi").mkdir()
    original = Classifier(tmp_path / "examples", directory, classes=["plum"])
    original.save(tmp_path / "classifier")
    shutil.rmtree(directory)
    loaded = Classifier.load(tmp_path / "classifier")
    assert loaded.labels == ["class 0", "class 1", "kiwi", "plum"]
    assert (loaded.predict_proba(QUERIES) == original.predict_proba(QUERIES)).all()
    assert Classifier(
        {"a": create_photos(0, 1), "b": create_photos(1, 1)}, tmp_path / "classifier"
    ).labels == ["a", "b"]
    assert "names are not used" in capsys.readouterr().err


def test_save_overwrites_only_a_classifier(classifier, tmp_path):
    classifier.save(tmp_path / "classifier")
    classifier.save(tmp_path / "classifier")
    (tmp_path / "classifier/notes.txt").write_text("mine")
    for path in ("classifier", "classifier/notes.txt", "."):
        with pytest.raises(InputError, match="would be lost"):
            classifier.save(tmp_path / path)
    assert (tmp_path / "classifier/notes.txt").read_text() == "mine"
    (tmp_path / "classifier/classes.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="cannot load the classes"):
        Classifier.load(tmp_path / "classifier")


def test_add_embeds_only_new_images_and_matches_a_single_fit(classifier, monkeypatch):
    extended, embedded, embed = (
        Classifier({"b": create_photos(1, 4), "c": create_photos(2, 1)}, create_pixel_model()),
        [],
        Model.embed,
    )
    monkeypatch.setattr(Model, "embed", lambda self, pixels: embedded.extend(pixels) or embed(self, pixels))
    extended.add({"a": create_photos(0, 4)}).add("c", create_photos(2, 2))
    assert len(embedded) == 6
    assert extended.predict_proba(QUERIES) == pytest.approx(classifier.predict_proba(QUERIES), abs=1e-4)
    with pytest.raises(InputError, match="two labels"):
        extended.add("a", create_photos(1, 1))


def test_predictions_convert_to_a_dataframe(classifier):
    table = pandas.DataFrame(classifier.predict(QUERIES, top_k=2, unknown=0.01))
    assert list(table) == ["path", "label", "probability", "similarity"]
    assert table.label.tolist() == ["a", "c", ""]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda classifier: classifier.predict(3), "image 0 is of type int"),
        (lambda classifier: classifier.predict([None]), "image 0 is of type NoneType"),
        (lambda classifier: classifier.predict({"a": 1}), "image 0 is of type dict"),
        (lambda classifier: classifier.predict(np.zeros((2, 2, 2, 2, 2))), r"has shape \(2, 2, 2, 2\)"),
        (lambda classifier: classifier.predict(np.zeros(5)), "image 0 is of type float64"),
        (lambda classifier: classifier.predict(torch.full((3, 8, 8), -1.5)), "values from -1.5 to -1.5"),
        (lambda classifier: classifier.predict(np.zeros((3, 8, 8))), "one color image or 3 gray ones"),
        (lambda classifier: classifier.predict(QUERIES, top_k="2"), "top_k must be an integer.*not '2'"),
        (lambda classifier: classifier.predict(QUERIES, unknown=5), "unknown must be a fraction.*not 5"),
        (lambda classifier: classifier.add(QUERIES), "support cannot be of type list"),
        (lambda classifier: classifier.add({None: QUERIES}), "label must be .* not None"),
        (
            lambda classifier: classifier.add({1: create_photos(5, 1)}),
            "some labels are strings and some are integers",
        ),
        (lambda classifier: classifier.add((QUERIES, ["a"])), "3 images and 1 labels"),
        (lambda classifier: classifier.save(None), "output directory must be a path"),
        (lambda classifier: Classifier(3, classifier.model), "support cannot be of type int"),
        (lambda classifier: Classifier({"a": QUERIES}, 3), "model must be .* not of type int"),
        (lambda classifier: Classifier(classes="ab", model=classifier.model), "classes must be a list"),
        (
            lambda classifier: Classifier(classes=["a", "b"], model=classifier.model),
            "does not use class names",
        ),
        (lambda classifier: Classifier(model=classifier.model), "no classes; pass `support` or `classes`"),
        (lambda classifier: Classifier(model=classifier.model, attributes={"a": [1]}), "from support images"),
        (lambda classifier: Classifier(classes=["a"], attributes={"a": [1]}), "`attributes` excludes"),
    ],
)
def test_invalid_argument_raises_its_own_message(classifier, call, message):
    with pytest.raises(InputError, match=message):
        call(classifier)


def test_one_class_classifier_requires_open_set_rejection():
    verifier = Classifier({"me": create_photos(0, 6)}, create_pixel_model())
    with pytest.raises(InputError, match=r"`unknown=0\.05`$"):
        verifier.predict(QUERIES)
    assert [prediction.label for prediction in verifier.predict(QUERIES, unknown=0.001)] == ["me", "", ""]
    with pytest.raises(InputError, match="add independent examples"):
        Classifier({"me": create_photos(0, 1)}, create_pixel_model()).predict(QUERIES, unknown=0.05)
    with_default_threshold = Classifier(
        {"me": create_photos(0, 1)}, create_pixel_model(similarities=[0.96, 0.97, 0.98])
    )
    assert [prediction.label for prediction in with_default_threshold.predict(QUERIES, unknown=0.05)] == [
        "me",
        "",
        "",
    ]


def test_names_false_leaves_a_shared_model_unchanged(clip_model):
    assert Classifier(create_examples(), clip_model, names=False).head.text_prior is None
    pipeline.evaluate(create_examples(), clip_model, names=False)
    assert Classifier(create_examples(), clip_model).head.text_prior is not None


def test_names_false_applies_to_a_saved_classifier(clip_model, tmp_path):
    queries = [create_photo(label, 9) for label in range(3)]
    Classifier(create_examples(), clip_model).save(tmp_path)
    with_names, without_names = (Classifier(model=tmp_path, names=names) for names in (True, False))
    expected = Classifier(create_examples(), clip_model, names=False).predict_proba(queries)
    assert with_names.head.text_prior is not None and without_names.head.text_prior is None
    assert without_names.predict_proba(queries) == pytest.approx(expected, abs=1e-4)


def test_name_only_classes_with_the_same_tokens_are_refused(clip_model):
    with pytest.raises(InputError, match=r"(?s)same text.*Kiwi and kiwi"):
        Classifier(model=clip_model, classes=["Kiwi", "kiwi", "plum"])
    assert Classifier({"Kiwi": create_photo(0, 0), "kiwi": create_photo(1, 0)}, clip_model).labels == [
        "Kiwi",
        "kiwi",
    ]


def test_results_directory_outside_a_project_is_not_the_default_model(tmp_path, monkeypatch):
    create_pixel_model().save(tmp_path / "results/model")
    monkeypatch.chdir(tmp_path)
    assert resolve_model_name(None) == "photos"


def test_drawing_model_detects_photographs_per_set(tmp_path, capsys):
    model = create_pixel_model(kind="drawings")
    photographs = [create_photo(label, 0, (96, 96)) for label in range(6)]
    drawings = create_drawing_directory(tmp_path / "drawings", range(3), 2)
    photographs[0].save(drawings / "class 0/outlier.png")
    classifier = Classifier(drawings, model)
    assert len(classifier.predict(drawings)) == 7 and "photographs" not in capsys.readouterr().err
    assert len(classifier.predict(photographs)) == 6 and "look like photographs" in capsys.readouterr().err
    with pytest.raises(InputError, match="look like photographs"):
        Classifier((photographs, [0, 1] * 3), model)
    with pytest.raises(InputError, match="look like photographs"):
        pipeline.evaluate((photographs, [0, 1] * 3), model, ways=2)
