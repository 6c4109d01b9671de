"""Editing a saved classifier gives what fitting the corrected examples would, without their files."""

import shutil

import numpy as np
import pytest
from classifier_helpers import create_examples, create_photos, create_pixel_model
from clips import create_clip_directory
from helpers import ROOT, create_photo, create_textured_photo

from pipeline import Classifier, InputError

PHOTOS = {label: create_photos(index, 3) for index, label in enumerate(["cat", "dog", "fox"])}
CATS, DOGS, FOXES = PHOTOS.values()
QUERIES = [create_textured_photo(label, 9) for label in range(3)]


def assert_equals_fresh_fit(classifier, examples):
    expected = Classifier(examples, classifier.model)
    assert classifier.labels == expected.labels
    np.testing.assert_allclose(classifier.predict_proba(QUERIES), expected.predict_proba(QUERIES), atol=1e-5)


@pytest.fixture
def classifier(tmp_path):
    for label, images in PHOTOS.items():
        (tmp_path / "data" / label).mkdir(parents=True)
        for index, image in enumerate(images):
            image.save(tmp_path / "data" / label / (f"{index}.png" if index else f"private_{label}.png"))
    Classifier(tmp_path / "data", create_pixel_model()).save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "data")
    return Classifier.load(tmp_path / "saved")


@pytest.mark.parametrize(
    ("method", "arguments", "expected"),
    [
        ("remove_class", ["dog"], {"cat": CATS, "fox": FOXES}),
        ("rename_class", ["cat", "lynx"], {"lynx": CATS, "dog": DOGS, "fox": FOXES}),
        ("rename_class", ["fox", "cat"], {"cat": CATS + FOXES, "dog": DOGS}),
        ("rename_class", ["fox", "fox"], PHOTOS),
        ("relabel", ["private_cat.png", "dog"], PHOTOS | {"cat": CATS[1:], "dog": [*DOGS, CATS[0]]}),
        ("relabel", ["/moved/fox/2.png", "ape"], PHOTOS | {"fox": FOXES[:2], "ape": FOXES[2:]}),
        ("relabel", [DOGS[2], "cat"], PHOTOS | {"cat": [*CATS, DOGS[2]], "dog": DOGS[:2]}),
    ],
)
def test_edit_equals_fitting_the_corrected_examples(classifier, method, arguments, expected):
    assert_equals_fresh_fit(getattr(classifier, method)(*arguments), expected)


def test_relabel_removes_the_class_that_it_empties(classifier):
    assert_equals_fresh_fit(classifier.relabel(CATS[0], "typo").relabel(CATS[0], "cat"), PHOTOS)


def test_saved_classifier_reveals_no_file_name(classifier, tmp_path):
    assert not any(b"private" in path.read_bytes() for path in (tmp_path / "saved").iterdir())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda classifier: classifier.remove_class("ape"), "no class 'ape'; the classes are cat, dog"),
        (lambda classifier: classifier.rename_class("cat", ""), "nonempty"),
        (lambda classifier: classifier.rename_class("cat", 7), "use one type"),
        (lambda classifier: classifier.relabel("1.png", "cat"), "3 examples are named 1.png"),
        (lambda classifier: classifier.relabel("dog/private_cat.png", "fox"), "neither a file nor"),
        (lambda classifier: classifier.relabel(QUERIES[0], "cat"), "not one of the classifier's examples"),
        (lambda classifier: classifier.relabel(CATS, "dog"), "one image, not 3"),
        (lambda classifier: classifier.rename_class("cat", "cat").add("dog", CATS[0]), "edit --relabel"),
    ],
)
def test_invalid_edit_changes_nothing(classifier, edit, message):
    with pytest.raises(InputError, match=message):
        edit(classifier)
    assert_equals_fresh_fit(classifier, PHOTOS)


def test_last_class_cannot_be_removed():
    with pytest.raises(InputError, match="only class"):
        Classifier(create_examples(1), create_pixel_model()).remove_class("cat").remove_class("dog")


def test_edit_keeps_groups_disabled(tmp_path):
    examples = {label: [create_photo(label, 0).rotate(turn * 180) for turn in (0, 1)] for label in range(3)}
    group_counts = []
    for groups in ("auto", "none"):
        Classifier(examples, create_pixel_model(), groups=groups).save(tmp_path)
        group_counts.append(Classifier.load(tmp_path).remove_class("2").head.examples.group_counts.tolist())
    assert group_counts == [[1, 1], [2, 2]]


def test_classifier_of_release_0_3_can_be_edited():
    classifier = Classifier.load(ROOT / "tests/fixtures/0.3.0/ridge")
    first, *others = classifier.labels
    assert classifier.remove_class(first).labels == others


@pytest.mark.slow
def test_text_prior_follows_the_new_name(tmp_path):
    classifier = Classifier(PHOTOS, create_clip_directory(tmp_path / "clip")[0], classes=["owl"])
    classifier.rename_class("cat", "lynx").rename_class("owl", "bat").remove_class("dog")
    expected = classifier.model.embed_names(["bat", "fox", "lynx"])
    np.testing.assert_allclose(classifier.head.text_prior.text_embeddings, expected, atol=1e-5)
