"""Fitting and evaluating with unlabeled images."""

import numpy as np
import pytest
import torch
from classifier_helpers import create_examples, create_photos, create_pixel_model
from helpers import create_photo_directory, create_textured_photo
from PIL import Image, ImageOps

import pipeline
from pipeline import Classifier, InputError
from pipeline.cli.fit import fit
from pipeline.data.unlabeled import MAX_UNLABELED_COUNT, sample_unlabeled_images
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.fitting import fit_head
from pipeline.model.head import Head
from pipeline.model.pool import UnlabeledPool

MODEL = create_pixel_model()
POOL = create_photos(0, 10, first=20) + create_photos(1, 10, first=20)
QUERIES = create_photos(0, 2, first=50) + create_photos(1, 2, first=50)


def sample_clusters(class_sizes, seed):
    """Gaussian clusters that overlap too much for one example to locate them."""
    rng, targets = np.random.default_rng(seed), torch.repeat_interleave(torch.tensor(class_sizes))
    means = np.random.default_rng(0).normal(size=(len(class_sizes), 64))
    embeddings = torch.tensor(means[targets] + rng.normal(0, 1.6, (len(targets), 64)), dtype=torch.float32)
    hashes = torch.from_numpy(rng.integers(1 << 60, size=len(targets)))
    return LabeledEmbeddings(list(range(len(class_sizes))), embeddings, targets, hashes)


@pytest.mark.parametrize(
    "pool_sizes", [[30] * 4, [50, 25, 10, 5], [30] * 6], ids=["balanced", "imbalanced", "other"]
)
def test_self_training_raises_one_shot_accuracy(pool_sizes):
    tests, gains = sample_clusters([100] * 4, 1), []
    for seed in range(2, 7):
        examples, pool = sample_clusters([1] * 4, seed), sample_clusters(pool_sizes, seed + 10)
        heads = fit_head(MODEL, examples), fit_head(MODEL, examples, unlabeled=pool)
        before, after = (
            head.compute_probabilities(tests.embeddings).argmax(1) == tests.targets for head in heads
        )
        gains.append(after.float().mean() - before.float().mean())
    assert np.mean(gains) > 0.03


def test_pseudo_labels_are_neither_examples_nor_calibration_data():
    supervised, classifier = (Classifier(create_examples(), MODEL, unlabeled=pool) for pool in (None, POOL))
    assert repr(classifier) == "<Classifier of 2 classes from 8 examples>"
    assert len(classifier.head.unlabeled.images) == 20
    assert classifier.head.similarities == pytest.approx(supervised.head.similarities)
    assert not torch.allclose(classifier.head.states[0][1], supervised.head.states[0][1], atol=1e-3)


def test_saved_classifier_is_inductive_and_independent_of_the_pool_order(tmp_path):
    Classifier(create_examples(1), MODEL, unlabeled=POOL).save(tmp_path / "saved")
    loaded = Classifier.load(tmp_path / "saved")
    expected = Classifier(create_examples(1), MODEL, unlabeled=POOL[::-1] * 2).predict_proba(QUERIES)
    assert np.concatenate([loaded.predict_proba(query) for query in QUERIES]) == pytest.approx(
        expected, abs=1e-5
    )


def test_edits_infer_the_pseudo_labels_again(tmp_path):
    pool = POOL + create_photos(2, 10, first=20)
    Classifier(create_examples(2), MODEL, unlabeled=pool).save(tmp_path / "saved")
    edited = Classifier.load(tmp_path / "saved").add("fox", pool[-2:]).remove_class("cat")
    expected = Classifier({"dog": create_photos(1, 2), "fox": pool[-2:]}, MODEL, unlabeled=pool)
    assert len(edited.head.unlabeled.images) == 28
    assert edited.predict_proba(QUERIES) == pytest.approx(expected.predict_proba(QUERIES), abs=1e-5)


@pytest.mark.parametrize("has_test_set", [False, True])
def test_no_head_of_an_evaluation_sees_a_labeled_image_or_its_copy(has_test_set, monkeypatch):
    examples, tests = create_examples(2), {"cat": QUERIES[:2], "dog": QUERIES[2:]}
    labeled = [*examples["cat"], *examples["dog"], *QUERIES * has_test_set]
    pool_sizes, self_train = set(), Head._self_train

    def record_pool_size(head, pool: UnlabeledPool):
        pool_sizes.add(len(pool.images))
        self_train(head, pool)

    monkeypatch.setattr(Head, "_self_train", record_pool_size)
    pool = [*POOL, *labeled, *map(ImageOps.mirror, labeled)]
    [result] = pipeline.evaluate(examples, MODEL, test=tests if has_test_set else None, unlabeled=pool)
    assert pool_sizes == {len(POOL)}
    assert result["images"] == 4


def test_saved_classifier_is_not_scored_on_its_unlabeled_images(capsys):
    classifier = Classifier(create_examples(), MODEL, unlabeled=POOL)
    [result] = pipeline.evaluate({"cat": [*QUERIES[:2], POOL[0]], "dog": QUERIES[2:]}, classifier)
    assert result["images"] == 4
    pipeline.evaluate({"cat": POOL[:4], "dog": POOL[-4:]}, classifier)
    assert "8 of these images are its own examples or unlabeled images" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["prototypical", "matching"])
def test_other_methods_take_unlabeled_images(method):
    classifier = Classifier(create_examples(1), create_pixel_model(method), unlabeled=POOL)
    assert [prediction.label for prediction in classifier.predict(QUERIES)] == ["cat", "cat", "dog", "dog"]


def test_fit_skips_unreadable_files_and_keeps_the_pool_when_adding(tmp_path, capsys):
    MODEL.save(tmp_path / "model")
    examples, more, pool = (
        create_photo_directory(tmp_path / name, [0, 1], count, first, create_textured_photo)
        for name, count, first in [("examples", 1, 0), ("more", 1, 1), ("pool", 6, 0)]
    )
    (pool / "broken.png").write_text("not an image")
    fit(examples, tmp_path / "saved", str(tmp_path / "model"), unlabeled=[pool])
    messages = capsys.readouterr().err
    assert "Skipped 1 unreadable image" in messages and "Fitted with 10 unlabeled images" in messages
    for unlabeled, expected in [(None, 8), ([pool / "class 0"], 4)]:
        fit(more, tmp_path / "saved", str(tmp_path / "saved"), add=True, unlabeled=unlabeled)
        assert f"Fitted with {expected} unlabeled images" in capsys.readouterr().err


def test_invalid_uses_of_unlabeled_are_refused():
    with pytest.raises(InputError, match="`unlabeled` contains no readable image"):
        Classifier(create_examples(1), MODEL, unlabeled=[b"not an image"])
    with pytest.raises(InputError, match="example images of at least 2 classes"):
        Classifier({"cat": create_photos(0, 2)}, MODEL, unlabeled=POOL)
    with pytest.raises(InputError, match="`unlabeled` has no effect on episodes"):
        pipeline.evaluate(create_examples(), MODEL, unlabeled=POOL, shots=1)


def test_a_pool_of_one_blank_image_or_only_examples_is_harmless():
    examples = create_examples(2)
    assert Classifier(examples, MODEL, unlabeled=examples["cat"]).head.unlabeled is None
    classifier = Classifier(examples, MODEL, unlabeled=Image.new("RGB", (40, 30)))
    assert classifier.predict_proba(QUERIES).argmax(1).tolist() == [0, 0, 1, 1]


def test_sample_of_unlabeled_images_is_bounded_uniform_and_seeded():
    sample = sample_unlabeled_images(iter(range(10_000)))
    assert len(set(sample)) == MAX_UNLABELED_COUNT and abs(np.mean(sample) - 5000) < 300
    assert sample == sample_unlabeled_images(range(10_000))
