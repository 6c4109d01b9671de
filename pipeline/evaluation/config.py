"""The `evaluate` section of params.yaml."""

from typing import Annotated

from pydantic import Field

from ..core.config import Auto, ConfigSection, NonEmptyString, Seed
from ..data.config import EpisodeCount, ImagesPerClass, Way


class EvaluateParams(ConfigSection):
    """The shape, count and seed of the test episodes, and additional data sets to evaluate on."""

    ways: Annotated[list[Way], Field(min_length=1)] | Auto = "auto"
    shots: Annotated[list[ImagesPerClass], Field(min_length=1)] | Auto = "auto"
    query: ImagesPerClass | Auto = "auto"
    episodes: EpisodeCount = 1000
    also_on: list[NonEmptyString] = []
    seed: Seed = 0
