"""The `data`, `episodes` and `cub` sections of params.yaml."""

from typing import Annotated, Literal

from pydantic import Field

from ..core.config import Auto, ConfigSection, NonEmptyString, Seed

CUB_URL = "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz?download=1"

Way = Annotated[int, Field(ge=2, le=2000)]
ImagesPerClass = Annotated[int, Field(ge=1, le=1000)]
EpisodeCount = Annotated[int, Field(ge=1, le=100_000)]
ImageSize = Annotated[int, Field(ge=16, le=1024)]  # pixels per side
ImageKind = Literal["drawings", "photos"]
FitMode = Literal["ink", "stretch", "centre"]


class DataParams(ConfigSection):
    """The `data` section: which images to use, and how to preprocess and split them."""

    source: NonEmptyString = "sources/omniglot.yaml"
    unlabeled: str = ""
    nested: bool = False
    groups: NonEmptyString = "auto"
    kind: Literal["auto", "drawings", "photos"] = "auto"
    size: ImageSize | Auto = "auto"
    fit: FitMode | Auto = "auto"
    antialias: bool = True
    rotations: bool | Auto = "auto"
    mirrors: bool | Auto = "auto"
    split: Literal["auto", "classes", "images"] = "auto"
    split_seed: Seed = 0


class EpisodeParams(ConfigSection):
    """The `episodes` section: the seed and count of the validation episodes."""

    seed: Seed = 0
    validation: EpisodeCount = 500


class CubParams(ConfigSection):
    """The `cub` section: where the CUB-200-2011 archive is, and whether to crop to its bounding boxes."""

    archive: NonEmptyString = CUB_URL
    crop_to_box: bool = True
