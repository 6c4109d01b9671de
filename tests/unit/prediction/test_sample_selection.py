"""Selecting the images to label: on embeddings, through `pipeline.suggest`, and as the manual shows it."""

import csv
import math
import shlex

import numpy as np
import pytest
import torch
from classifier_helpers import create_examples, create_photos, create_pixel_model
from helpers import create_photo_directory, create_textured_photo, read_manual_blocks
from PIL import Image, ImageEnhance, ImageOps
from typer.testing import CliRunner

import pipeline
from pipeline import Classifier, InputError
from pipeline.api import resolution
from pipeline.cli.app import app
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.head import Head
from pipeline.prediction import sample_selection
from pipeline.prediction.sample_selection import select_samples, shortlist_candidates

MODEL = create_pixel_model()


def sample_clusters(class_sizes):
    rng, targets = np.random.default_rng(0), torch.repeat_interleave(torch.tensor(class_sizes))
    embeddings = rng.normal(size=(len(class_sizes), 64))[targets] + rng.normal(0, 0.7, (len(targets), 64))
    hashes = torch.from_numpy(rng.integers(1 << 60, size=len(targets)))
    return LabeledEmbeddings(list(range(len(class_sizes))), torch.tensor(embeddings).float(), targets, hashes)


def get_indices(predictions):
    return [int(prediction.path.removeprefix("image ")) for prediction in predictions]


def test_first_batch_has_one_image_of_each_class():
    pool = sample_clusters([40, 30, 20, 20, 10, 10])
    assert sorted(pool.targets[select_samples(MODEL.scorer, pool, 6)].tolist()) == list(range(6))


def test_class_with_one_percent_of_the_pool_is_found():
    pool = sample_clusters([100, 100, 100, 3])
    assert 3 in pool.targets[select_samples(MODEL.scorer, pool, 12)]


def test_class_without_examples_is_selected_first():
    pool = sample_clusters([30, 30, 30, 10])
    head = Head.fit_uncalibrated(MODEL.scorer, pool[np.arange(0, 90, 10)])
    assert pool.targets[select_samples(MODEL.scorer, pool, 1, head)].tolist() == [3]


def test_examples_and_excluded_rows_are_never_selected():
    pool = sample_clusters([12, 12])
    head = Head.fit_uncalibrated(MODEL.scorer, pool[np.array([0, 12])])
    assert sorted(select_samples(MODEL.scorer, pool, 99, head, [1, 13])) == [*range(2, 12), *range(14, 24)]
    assert select_samples(MODEL.scorer, pool, 3, head, range(24)) == []


def test_stream_is_reduced_to_a_bounded_pool_that_keeps_a_rare_class(monkeypatch):
    for name, value in {
        "UNIFORM_COUNT": 40,
        "DISTANT_COUNT": 20,
        "LANDMARK_COUNT": 20,
        "BUFFER_SIZE": 200,
    }.items():
        monkeypatch.setattr(sample_selection, name, value)
    images = sample_clusters([4, 1000, 1000, 996])
    pool = shortlist_candidates(MODEL.scorer, (images[start : start + 50] for start in range(0, 3000, 50)))
    assert len(pool) <= 200
    assert set(pool.targets[select_samples(MODEL.scorer, pool, 12)].tolist()) == {0, 1, 2, 3}


def test_suggest_returns_one_image_of_each_set_of_near_duplicates(capsys):
    examples = create_examples(1)
    originals = [*create_photos(0, 5), *create_photos(1, 5)]  # the first of each class is an example
    darker = [ImageEnhance.Brightness(image).enhance(0.9) for image in originals]
    images = [*originals, *originals, *map(ImageOps.mirror, originals), *darker]
    indices = get_indices(pipeline.suggest(images, 40, support=examples, model=MODEL))
    assert sorted(index % 10 for index in indices) == [1, 2, 3, 4, 6, 7, 8, 9]
    assert "Only 8 images selected" in capsys.readouterr().err


def test_suggest_reports_the_predictions_of_a_classifier():
    classifier, images = Classifier(create_examples(2), MODEL), create_photos(0, 6) + create_photos(1, 6)
    suggestions = pipeline.suggest(images, 4, model=classifier)
    expected = classifier.predict([images[index] for index in get_indices(suggestions)])
    assert [each.top for each in suggestions] == [
        [(each.label, pytest.approx(each.probability))] for each in expected
    ]


@pytest.mark.parametrize("images", [create_photos(0, 1), create_photos(0, 2), [Image.new("RGB", (9, 9))] * 3])
def test_suggest_handles_tiny_pools(images):
    [suggestion] = pipeline.suggest(images, 1, model=MODEL)
    assert suggestion.label == "" and math.isnan(suggestion.probability)


def test_suggest_refuses_invalid_arguments():
    with pytest.raises(InputError, match="count must be an integer from 1 to 1,000, not 0"):
        pipeline.suggest(create_photos(0, 2), 0, model=MODEL)
    with pytest.raises(InputError, match="contains no readable image"):
        pipeline.suggest([], model=MODEL)


def test_manual_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(resolution, "DEFAULT_MODEL", "pixel-model")
    MODEL.save("pixel-model")
    for name, count in [("photos", 14), ("examples", 2)]:
        create_photo_directory(tmp_path / name, [0, 1], count, create_image=create_textured_photo)
    (tmp_path / "photos/broken.png").write_text("not an image")
    commands = "".join(read_manual_blocks("docs/unlabeled.md", "sh")).splitlines()
    results = [CliRunner().invoke(app, shlex.split(command, comments=True)[1:]) for command in commands]
    assert [result.exit_code for result in results] == [0] * 4
    first, second = (list(csv.DictReader(result.stdout.splitlines())) for result in results[:2])
    assert len(first) == 20 and {(row["label"], row["probability"]) for row in first} == {("", "")}
    assert len(second) == 10 and all(row["label"] in row["path"] for row in second)
    assert "broken.png" in results[0].stderr
    exec("\n".join(read_manual_blocks("docs/unlabeled.md", "python")), {})
