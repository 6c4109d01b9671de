"""Sample the validation and test episodes on which every model is evaluated."""

from pipeline.data.config import EpisodeParams
from pipeline.data.episodes import sample_validation_index, save_episode_index
from pipeline.data.split import Split
from pipeline.evaluation.config import EvaluateParams
from pipeline.evaluation.index import sample_test_episodes, validate_image_split_params
from pipeline.project.paths import PREPARED_DIRECTORY, TEST_EPISODES_FILE, VALIDATION_EPISODES_FILE
from stages import read_params_section, run_stage


def main() -> None:
    """Write both episode indices. They are empty for a split by image."""
    validation_split, test_split = (Split.load(PREPARED_DIRECTORY / name) for name in ("val", "test"))
    params = read_params_section("evaluate", EvaluateParams)
    test_index, validation_index = [], []
    if test_split.is_split_by_image:
        validate_image_split_params(params)
    else:
        test_index = sample_test_episodes(test_split, params)
        validation_index = sample_validation_index(
            validation_split, read_params_section("episodes", EpisodeParams)
        )
    save_episode_index(TEST_EPISODES_FILE, test_index)
    save_episode_index(VALIDATION_EPISODES_FILE, validation_index)


if __name__ == "__main__":
    run_stage(main)
