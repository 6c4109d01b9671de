import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.data.episodes import (
    load_episode_index,
    sample_episodes,
    sample_without_replacement,
    save_episode_index,
)
from pipeline.data.images.transform import ImageTransform
from pipeline.data.split import Split
from pipeline.evaluation.config import EvaluateParams
from pipeline.evaluation.index import sample_test_episodes


def create_random_split(counts, views=(0,), **fields):
    """Random images, in classes that alternate between two class groups."""
    images = np.random.default_rng(0).integers(0, 255, (sum(counts), 16, 16, 1), np.uint8)
    names = [f"group{index % 2}/c{index}" for index in range(len(counts))]
    transform = ImageTransform(kind="drawings", size=16, fit="ink")
    return Split(images, names, counts, list(views), transform, "", **fields)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(4, 9), min_size=3, max_size=8), st.integers(2, 4), st.sampled_from([1, 4, 8]))
def test_sample_episodes_returns_distinct_classes_and_images(counts, images_per_class, view_count):
    split = create_random_split(counts, range(view_count))
    for items in sample_episodes(split, np.random.default_rng(0), 20, 3, images_per_class):
        labels = split.get_labels(items)
        assert len(np.unique(items)) == items.size
        assert (labels == labels[:, :1]).all()
        assert len(set(labels[:, 0])) == 3


def test_sample_without_replacement_is_uniform_at_every_index():
    samples = sample_without_replacement(np.random.default_rng(0), np.full(20_000, 5), 3)
    for column in samples.T:
        assert np.bincount(column) / len(column) == pytest.approx([0.2] * 5, abs=0.01)


def test_sample_episodes_within_groups_uses_one_group_per_episode():
    split = create_random_split([3] * 10, within_groups=True)
    groups = split.get_labels(sample_episodes(split, np.random.default_rng(0), 50, 4, 2)[..., 0]) % 2
    assert (groups == groups[:, :1]).all()
    assert set(groups[:, 0]) == {0, 1}


def test_split_views_are_rotations_and_mirrored_rotations():
    split = create_random_split([2, 3], range(8))
    image, views = split.images[3], split.load_pixels(3 + 5 * np.arange(8))
    for rotation_count in range(4):
        assert (views[rotation_count] == np.rot90(image, rotation_count)).all()
        assert (views[4 + rotation_count] == np.fliplr(np.rot90(image, rotation_count))).all()
    assert split.format_class_name(11) == "group1/c1, rotated 90°, mirrored"


def test_episode_index_samples_each_setting_independently(tmp_path):
    split = create_random_split([20] * 30)
    [single_setting] = sample_test_episodes(split, EvaluateParams(ways=[20], shots=[5], episodes=9))
    save_episode_index(tmp_path / "index", sample_test_episodes(split, EvaluateParams(episodes=9)))
    index = load_episode_index(tmp_path / "index")
    assert [episodes.name for episodes in index] == ["5way_1shot", "5way_5shot", "20way_1shot", "20way_5shot"]
    assert (index[-1].items == single_setting.items).all()
    assert (
        sample_test_episodes(split, EvaluateParams(episodes=9, seed=1))[-1].items != single_setting.items
    ).any()


def test_auto_episode_shape_shrinks_to_fit_split_and_is_logged(capsys):
    index = sample_test_episodes(create_random_split([8, 8, 30]), EvaluateParams(episodes=2))
    assert [(episodes.name, episodes.items.shape) for episodes in index] == [
        ("3way_1shot", (2, 3, 4)),
        ("3way_5shot", (2, 3, 8)),
    ]
    stderr = capsys.readouterr().err
    assert "ways [3]" in stderr and "c1 (8)" in stderr and "c2" not in stderr


def test_episode_shape_error_names_every_invalid_parameter():
    with pytest.raises(
        InputError, match=r"(?s)evaluate.ways: 9.*at most 3.*evaluate.shots \+ evaluate.query.*c1 \(8\)"
    ):
        sample_test_episodes(create_random_split([30, 8, 30]), EvaluateParams(ways=[9], shots=[5], query=15))
