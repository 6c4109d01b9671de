import shutil

import pytest
from classifier_helpers import create_pixel_model
from clips import create_clip_directory
from helpers import create_textured_photo, wait_until
from scipy.stats import binomtest
from web_helpers import (
    CLASSES,
    create_session,
    create_unlabeled_images,
    get_true_label,
    label_correctly,
    read_labels,
)

from pipeline import Classifier, InputError
from pipeline.api.resolution import resolve_model
from pipeline.web.session import BATCH_SIZE, RANDOM_COUNT

CAT, DOG = "images/cat_0.png", "images/dog_0.png"


@pytest.fixture(autouse=True)
def write_images(tmp_path):
    create_unlabeled_images(tmp_path)


def list_names(session, view):
    return [image["name"] for image in session.get_state()["views"][view]["images"]]


def count_classes(session):
    return {each["name"]: each["count"] for each in session.get_state()["classes"]}


def test_batches_cover_every_image_once_and_predict_from_the_labels(tmp_path):
    shutil.copy(tmp_path / CAT, tmp_path / "images/cat_copy.png")
    (tmp_path / "images/broken.png").write_text("not an image")
    session, names = create_session(tmp_path), []
    while (batch := session.suggest_batch()).names:
        assert len(batch.names) == BATCH_SIZE and len(batch.random_names) >= RANDOM_COUNT
        assert read_labels(tmp_path).keys() == set(names)  # predictions are not written
        expected = {name: get_true_label(name) for name in batch.names} if names else {}
        assert {name: label for name, (label, _) in batch.predictions.items()} == expected
        label_correctly(session, batch.names)
        names += batch.names
    assert len(set(names)) == len(names) == 48
    assert session.get_state()["errors"][0].startswith("images/broken.png: not a JPEG")


def test_predictions_keep_a_small_class_when_the_examples_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.web.learner.MAX_PREVIEW_EXAMPLES", 6)
    session = create_session(tmp_path)
    label_correctly(session, [CAT, *(name for name in session.names if get_true_label(name) != "cat")])
    assert {label for label, _ in session.suggest_batch().predictions.values()} == {"cat"}


def test_class_names_alone_give_the_first_predictions(tmp_path):
    model = resolve_model(create_clip_directory(tmp_path / "clip")[0], "cpu").model
    session = create_session(tmp_path, model=model)
    assert len(session.suggest_batch().predictions) == BATCH_SIZE
    label_correctly(session, [CAT, DOG])
    assert Classifier.load(session.save_classifier()).labels == CLASSES


def test_restart_keeps_labels_skips_and_classes(tmp_path):
    session = create_session(tmp_path)
    session.record_labels({CAT: "cat", DOG: None})
    session.add_class(" owl ")
    session.rename_class("fox", "wolf")
    restarted = create_session(tmp_path)  # with the same --classes
    assert read_labels(tmp_path) == {CAT: "cat"}
    assert list(count_classes(restarted).items()) == [("cat", 1), ("dog", 0), ("wolf", 0), ("owl", 0)]
    assert list_names(restarted, "skipped") == [DOG]
    (tmp_path / "labels.csv").unlink()
    assert list_names(create_session(tmp_path), "skipped") == []


def test_undo_reverts_each_kind_of_edit_and_returns_to_its_batch(tmp_path):
    session, states = create_session(tmp_path), []
    first, second, *_ = session.suggest_batch().names
    for edit in (
        lambda: session.record_labels({first: "cat", second: "dog"}),
        lambda: session.record_labels({first: "fox"}),
        lambda: session.record_labels({second: None}),
        lambda: session.rename_class("fox", "cat"),
        lambda: session.add_class("owl"),
        lambda: session.remove_class("dog"),
    ):
        states.append((session.get_state(), read_labels(tmp_path)))
        edit()
    assert count_classes(session) == {"cat": 1, "owl": 0}
    session.suggest_batch()
    for state in reversed(states):
        session.undo_edit()
        assert (session.get_state(), read_labels(tmp_path)) == state


def test_stale_writer_overwrites_no_newer_decision(tmp_path):
    first, second = create_session(tmp_path, is_embedded=False), create_session(tmp_path, is_embedded=False)
    first.record_labels({CAT: "dog"})
    second.record_labels({CAT: "cat"})
    first.undo_edit()
    first.record_labels({CAT: "fox", DOG: "dog"}, overwrite=False)
    assert read_labels(tmp_path) == {CAT: "cat", DOG: "dog"}
    second.rename_class("dog", "hound")
    with pytest.raises(InputError, match="there is no class 'dog'"):
        first.record_labels({CAT: "dog"})


def test_invalid_edits_are_refused(tmp_path):
    (tmp_path / "labels.csv").write_text(f"path,label,notes\n{CAT},cat,from May\n")
    session = create_session(tmp_path, is_embedded=False)
    for edit, message in [
        (lambda: session.record_labels({DOG: "dog", "labels.csv": "cat"}), "not one of the images"),
        (lambda: session.record_labels({CAT: None}), "has other columns"),
        (lambda: session.add_class("  "), "a class name must have"),
        (lambda: session.rename_class("cat", "a\nb"), "no control character"),
        (lambda: session.remove_class("cat"), "has images"),
    ]:
        with pytest.raises(InputError, match=message):
            edit()
    assert read_labels(tmp_path) == {CAT: "cat"}


def test_labeling_starts_before_every_image_is_embedded(tmp_path):
    session = create_session(tmp_path, is_embedded=False)
    names = session.list_images_to_embed()
    session.pool.embed_images(names[:24])
    assert len(session.suggest_batch().names) == BATCH_SIZE
    assert set(session.batch.names) <= set(names[:24])
    assert session.get_state()["embedded_count"] == 24
    with session.pool.embed_in_background(names):
        wait_until(lambda: not session.get_state()["is_embedding"])
    assert session.get_state()["embedded_count"] == 48


def test_suggestions_do_not_depend_on_the_labels_of_the_random_sample(tmp_path):
    session, suggestions = create_session(tmp_path), []
    sample = list(session.names)[:6]
    label_correctly(session, list(session.names)[-6:])
    for labels in (map(get_true_label, sample), CLASSES * 2):
        session.record_labels(dict(zip(sample, labels, strict=True)))
        batch = session.suggest_batch()
        suggestions.append(set(batch.names) - set(batch.random_names))
    assert suggestions[0] == suggestions[1] != set()


def test_accuracy_is_measured_on_the_random_sample_only(tmp_path):
    session = create_session(tmp_path)
    names = list(session.names)
    label_correctly(session, names[20:])  # as if the user had chosen them
    assert session.update_assessment().accuracy is None
    session.record_labels({names[0]: None})
    label_correctly(session, names[1:9])
    session.record_labels({names[9]: "dog" if get_true_label(names[9]) == "cat" else "cat"})
    accuracy = create_session(tmp_path).update_assessment().accuracy
    assert (accuracy.sample_size, accuracy.value) == (9, pytest.approx(8 / 9))
    assert (accuracy.low, accuracy.high) == pytest.approx(binomtest(8, 9).proportion_ci())


@pytest.mark.parametrize("source", ["near-duplicates", "column"])
def test_accuracy_is_not_inflated_by_groups(tmp_path, source):
    shutil.rmtree(tmp_path / "images")
    (tmp_path / "images").mkdir()
    rows = ["path,label,patient"]
    for scene in range(24):  # with arbitrary labels, so that only leakage beats chance
        for frame in range(3):
            image = create_textured_photo(scene, frame if source == "column" else 0)
            image.point(lambda value, offset=frame: value + offset).save(
                tmp_path / f"images/{scene}_{frame}.png"
            )
            rows.append(
                f"images/{scene}_{frame}.png,{CLASSES[scene % 3]},{scene if source == 'column' else ''}"
            )
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    accuracy = create_session(tmp_path).update_assessment().accuracy
    assert (accuracy.sample_size, accuracy.group_count) == (72, 24)
    assert accuracy.low < 1 / 3 < accuracy.high < 0.8


def test_mislabeled_image_is_listed_until_it_is_reviewed(tmp_path):
    session = create_session(tmp_path)
    label_correctly(session, session.names)
    session.record_labels({CAT: "dog"})
    session.update_assessment()
    [suspect] = session.get_state()["views"]["suspects"]["images"]
    assert (suspect["name"], suspect["label"], suspect["prediction"][0]) == (CAT, "dog", "cat")
    session.record_labels({CAT: "dog"})
    session.update_assessment()
    assert list_names(session, "suspects") == []


def test_saved_classifier_has_the_rows_outside_the_images_but_no_test_row(tmp_path):
    for number in range(2):
        create_textured_photo(7, number).save(tmp_path / f"owl_{number}.png")
    (tmp_path / "labels.csv").write_text("path,label,split\nowl_0.png,owl,train\nowl_1.png,owl,test\n")
    session = create_session(tmp_path)
    label_correctly(session, [CAT, DOG])
    classifier = Classifier.load(session.save_classifier())
    assert classifier.labels == ["cat", "dog", "owl"]
    assert len(classifier.head.examples) == 3 < len(classifier.head.unlabeled.images)
    assert [each.label for each in classifier.predict([tmp_path / "owl_1.png", tmp_path / CAT])] == [
        "owl",
        "cat",
    ]
    assert list_names(session, "labeled") == [DOG, CAT]


def test_save_replaces_only_its_own_unchanged_classifier(tmp_path):
    other = Classifier({"a": tmp_path / CAT, "b": tmp_path / DOG}, create_pixel_model())
    other.save(tmp_path / "labels-classifier")
    session = create_session(tmp_path)
    with pytest.raises(InputError, match="no labeled images yet"):
        session.save_classifier()
    label_correctly(session, [CAT, DOG])
    assert session.save_classifier().name == "labels-classifier-2"
    label_correctly(session, ["images/fox_0.png"])
    assert create_session(tmp_path).save_classifier().name == "labels-classifier-2"
    assert Classifier.load(tmp_path / "labels-classifier-2").labels == CLASSES
    other.save(tmp_path / "labels-classifier-2")
    assert session.save_classifier().name == "labels-classifier-3"
    assert Classifier.load(tmp_path / "labels-classifier").labels == ["a", "b"]


def test_save_names_a_missing_labeled_image(tmp_path):
    (tmp_path / "labels.csv").write_text(f"path,label\n{CAT},cat\ngone.png,dog\n")
    with pytest.raises(InputError, match=r"gone\.png: No such file"):
        create_session(tmp_path).save_classifier()
