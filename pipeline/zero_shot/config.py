"""The `zero_shot` section of params.yaml. Importing it does not import PyTorch."""

from typing import Literal

from ..core.config import Auto, ConfigSection, NonEmptyString
from ..core.constants import DINOV2_ENCODER
from ..data.config import ImageSize

ZeroShotDataset = Literal["cub", "generated", "own"]


class ZeroShotParams(ConfigSection):
    """The zero-shot parameters. params.yaml documents each key."""

    datasets: list[ZeroShotDataset] = ["cub"]
    attributes: NonEmptyString = "sources/cub.yaml"
    method: Literal["ridge", "prototypical"] = "ridge"
    names: NonEmptyString | Literal[False] = False
    encoder: NonEmptyString = DINOV2_ENCODER
    size: ImageSize | Auto = "auto"
    ten_crops: bool = False

    def get_attribute_table(self, dataset: str) -> str | None:
        """Return the path of the user's attribute table for `dataset`, or None for the built-in attributes.

        A table applies to "own" if that is among `datasets`, and otherwise overrides the built-in attributes.
        A .yaml path is a data set's specification, and selects the attributes that come with the data.
        """
        is_built_in = self.attributes.endswith(".yaml") or ("own" in self.datasets and dataset != "own")
        return None if is_built_in else self.attributes
