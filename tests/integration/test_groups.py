"""Held-out estimates keep each group together: folds, intervals, calibration and rejection."""

import shutil

import numpy as np
import pytest
import torch
from helpers import create_photo, create_textured_photo
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

import pipeline
from pipeline import Classifier, InputError
from pipeline.core.statistics import compute_accuracy_interval, compute_paired_half_width
from pipeline.data.images.transform import ImageTransform
from pipeline.evaluation.cross_validation import evaluate_embeddings
from pipeline.model.config import ModelConfig, ModelParams, resolve_model_params
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.groups import NEVER_HELD_OUT, assign_folds, assign_groups, list_fold_masks, sample_holdout
from pipeline.model.head import Head
from pipeline.model.model import Model


@pytest.fixture(scope="module")
def model():
    params = resolve_model_params(ModelParams(encoder="pixels"), "photos")
    transform = ImageTransform(kind="photos", size=32, fit="stretch")
    return Model(ModelConfig(model=params, preparation=transform))


def create_scene(seed):
    values = np.random.default_rng(seed).uniform(30, 200, (10, 10, 3))
    return Image.fromarray(values.astype(np.uint8)).resize((64, 64))


def create_embeddings(targets, groups=None, embeddings=None, seed=0):
    targets = torch.as_tensor(targets)
    if embeddings is None:
        embeddings = torch.randn(len(targets), 64, generator=torch.Generator().manual_seed(seed))
    declared = None if groups is None else torch.as_tensor(groups)
    labels, pixel_hashes = list(range(int(targets.max()) + 1)), torch.arange(len(targets))
    return LabeledEmbeddings(labels, embeddings, targets, pixel_hashes, declared_groups=declared)


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """20 people with 4 images each, under labels that have nothing to do with their appearance."""
    directory, rows = tmp_path_factory.mktemp("people"), ["filename,label,patient"]
    for person in range(20):
        (directory / f"tree/label {person % 4}/person {person}").mkdir(parents=True)
        for index in range(4):
            path = directory / f"tree/label {person % 4}/person {person}/{index}.png"
            Image.blend(create_photo(person, 0), create_scene([person, index]).resize((40, 30)), 0.5).save(
                path
            )
            shutil.copy(path, directory / f"{person}_{index}.png")
            rows.append(f"{person}_{index}.png,label {person % 4},{person}")
    (directory / "labels.csv").write_text("\n".join(rows))
    return directory


@pytest.mark.parametrize(("path", "source"), [("labels.csv", "column patient"), ("tree", "subdirectories")])
def test_declared_groups_remove_the_leak_by_default(model, people, path, source):
    [grouped], [ungrouped] = (
        pipeline.evaluate(people / path, model, groups=mode) for mode in ("auto", "none")
    )
    assert (grouped["groups"], grouped["group_sources"]) == (20, [source])
    assert grouped["interval"][0] < 0.25 and grouped["accuracy"] < 0.5
    assert ungrouped["groups"] > 40 and ungrouped["accuracy"] > 0.7


def test_groups_argument_accepts_a_list_or_a_mapping(model, people):
    paths = sorted(people.glob("*.png"))
    groups = np.array([int(path.name.split("_")[0]) for path in paths])
    [result] = pipeline.evaluate((paths, groups % 4), model, groups=groups)
    assert result["groups"] == 20 and result["accuracy"] < 0.5
    images = {"a": paths[:8], "b": paths[8:16]}
    classifier = Classifier(images, model, groups={"a": groups[:8], "b": groups[8:16]})
    assert classifier.head.examples.group_counts.tolist() == [2, 2]
    for invalid_groups, message in [
        (groups[:3], "80 images and 3 groups"),
        ("patient", "not a table"),
        (3, "int"),
    ]:
        with pytest.raises(InputError, match=message):
            Classifier((paths, groups % 4), model, groups=invalid_groups)


@pytest.mark.parametrize(
    "transform",
    [
        ImageOps.mirror,
        lambda image: image.rotate(90),
        lambda image: ImageOps.flip(image).rotate(13, Image.Resampling.BILINEAR),
        lambda image: ImageEnhance.Brightness(image).enhance(0.4),
        lambda image: image.crop((2, 2, 64, 64)),
    ],
    ids=["mirrored", "rotated-90", "flipped-and-rotated-13", "darker", "shifted"],
)
def test_transformed_copies_share_a_group(model, transform):
    scenes = [create_scene(seed) for seed in range(16)]
    images, labels = scenes + list(map(transform, scenes)), [seed % 2 for seed in range(16)] * 2
    [result] = pipeline.evaluate((images, labels), model)
    assert (result["groups"], result["group_sources"]) == (16, ["near-duplicates"])
    assert {frozenset(pair["files"]) for pair in result["near_copies"]} == {
        frozenset([f"image {index}", f"image {index + 16}"]) for index in range(16)
    }


def test_two_close_pairs_of_one_scene_form_one_group(model):
    generator = torch.Generator().manual_seed(0)
    scenes, pairs, shots = (torch.randn(count, 64, generator=generator) for count in (24, 48, 96))
    embeddings = scenes.repeat_interleave(4, 0) + 0.25 * pairs.repeat_interleave(2, 0) + 0.02 * shots
    examples, _ = assign_groups(model, create_embeddings(np.arange(96) // 24, embeddings=embeddings))
    assert examples.groups.tolist() == [row // 4 * 4 for row in range(96)]


def test_second_frames_do_not_tighten_the_rejection_threshold(model):
    def load_images(label, numbers):
        return [create_textured_photo(label, number).resize((96, 96)) for number in numbers]

    examples = {label: load_images(label, range(12)) for label in range(4)}
    with_frames = {
        label: images + [image.crop((2, 2, 96, 96)) for image in images] for label, images in examples.items()
    }
    queries = [image for label in range(4) for image in load_images(label, range(20, 50))]
    predictions = Classifier(with_frames, model).predict(queries, unknown=0.05)
    assert np.mean([prediction.label == "" for prediction in predictions]) <= 0.15


def test_example_order_changes_no_result(model):
    images = [
        Image.blend(create_photo(index % 3, 0), create_scene(index).resize((40, 30)), 0.8)
        for index in range(24)
    ]
    labels, queries = np.arange(24) % 3, [create_scene(seed) for seed in range(50, 55)]
    order = np.random.default_rng(0).permutation(24)
    first, second = (images, labels), ([images[index] for index in order], labels[order])
    assert Classifier(first, model).predict_proba(queries) == pytest.approx(
        Classifier(second, model).predict_proba(queries), abs=1e-5
    )
    [first_result], [second_result] = (pipeline.evaluate(data, model) for data in (first, second))
    assert first_result["classes"] == second_result["classes"]


def test_saved_classifier_links_added_images_to_its_groups(model, tmp_path):
    scenes = {label: [create_scene([label, index]) for index in range(5)] for label in range(2)}
    Classifier(scenes, model, groups={0: list("abcde"), 1: list("fghij")}).save(tmp_path)
    classifier = Classifier.load(tmp_path)
    classifier.add({"0": [create_scene(99), ImageOps.mirror(scenes[0][1])]}, groups={"0": ["a", None]})
    assert classifier.labels == [0, 1]
    assert classifier.head.examples.class_sizes.tolist() == [7, 5]
    assert classifier.head.examples.group_counts.tolist() == [5, 5]
    classifier.add({1: create_scene(98)})
    assert classifier.head.examples.group_sources == ["the groups argument", "near-duplicates"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 8)), min_size=1, max_size=40), st.integers(2, 10))
def test_folds_keep_groups_whole_and_never_hold_out_a_whole_class(rows, fold_count):
    targets, groups = np.array(rows).T
    examples = create_embeddings(targets, groups)
    folds = assign_folds(examples, fold_count).numpy()
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    for fold in set(folds) - {NEVER_HELD_OUT}:
        assert set(targets[folds != fold]) == set(targets)
    holdout = sample_holdout(examples, 0.25)
    assert not set(groups[holdout]) & set(groups[~holdout])


def test_learning_curve_ends_at_the_mean_number_of_examples(model):
    result = evaluate_embeddings(model, create_embeddings(np.arange(48) // 16))
    assert (result.fold_count, result.examples_per_class) == (10, 14.4)


def test_single_group_class_is_used_but_not_scored(model):
    targets = np.arange(18) // 6
    result = evaluate_embeddings(model, create_embeddings(targets, np.minimum(np.arange(18), 12)))
    assert (result.unscored_labels, result.image_count) == ([2], 12)


def test_one_scorable_class_gives_no_accuracy(model):
    with pytest.raises(InputError, match=r"(?s)cannot be estimated.*1: 1 image in 1 group"):
        evaluate_embeddings(model, create_embeddings([0] * 20 + [1]))


def test_classes_of_one_scene_each_are_rejected_unless_groups_are_disabled(model):
    frames = {label: [create_scene(label).crop((x, 0, 64, 64)) for x in range(3)] for label in range(3)}
    with pytest.raises(InputError, match=r"(?s)3 images in 1 group.*near-duplicates.*groups='none'"):
        pipeline.evaluate(frames, model)
    assert not Classifier(frames, model).calibrated
    assert pipeline.evaluate(frames, model, groups="none")[0]["images"] == 9


def test_test_images_of_a_known_group_are_excluded(model):
    examples = {label: [create_scene([label, index]) for index in range(4)] for label in range(2)}
    copies = {label: [ImageOps.mirror(images[0])] for label, images in examples.items()}
    tests = {label: [*images, create_scene([label, 9])] for label, images in copies.items()}
    [result] = pipeline.evaluate(examples, model, test=tests)
    assert (result["images"], result["left_out"]) == (2, ["0, image 0", "1, image 0"])
    with pytest.raises(InputError, match="every test image shares a group"):
        pipeline.evaluate(examples, model, test=copies)


def test_intervals_count_a_group_of_identical_outcomes_once():
    correct, targets = np.arange(20) % 5 > 0, np.arange(20) % 2
    repeated = [values.repeat(6) for values in (correct, targets, np.arange(20))]
    assert compute_accuracy_interval(*repeated) == pytest.approx(compute_accuracy_interval(correct, targets))
    differences = correct - 0.5
    assert compute_paired_half_width(differences.repeat(6), repeated[2]) == compute_paired_half_width(
        differences
    )


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(3, 60), (16, 16)])
def test_cross_validated_interval_covers_chance_on_noise(model, sizes):
    targets, covered = np.repeat([0, 1], sizes), []
    for seed in range(60):
        examples, correct = create_embeddings(targets, seed=seed), np.zeros(len(targets), bool)
        for mask in list_fold_masks(examples, 10):
            predicted = (
                Head.fit_uncalibrated(model.scorer, examples[~mask])
                .compute_probabilities(examples[mask].embeddings)
                .argmax(1)
            )
            correct[mask] = predicted == examples[mask].targets
        low, high = compute_accuracy_interval(correct, targets, cross_validated=True)
        covered.append(low <= 0.5 <= high)
    assert np.mean(covered) >= 0.9
