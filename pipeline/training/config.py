"""The `train` section of params.yaml. Importing it does not import PyTorch."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ..core.config import Auto, ConfigSection, NonEmptyString, PositiveFloat
from ..data.config import ImagesPerClass, Way

StepCount = Annotated[int, Field(ge=0, le=10_000_000)]
OptimizerName = Literal["muon", "adam", "sgd"]
Schedule = Literal["linear", "cosine", "constant", "step"]

DEFAULT_MOMENTUM = 0.9
DEFAULT_WEIGHT_DECAYS = {"muon": 0.02, "adam": 0.0, "sgd": 5e-4}


class TrainParams(ConfigSection):
    """The requested training parameters. params.yaml documents each key."""

    start_from: NonEmptyString | Literal[False] = False
    episodes: StepCount | Auto = "auto"
    way: Way | Auto = "auto"
    shot: ImagesPerClass = 1
    query: ImagesPerClass | Auto = "auto"
    related: Annotated[int, Field(ge=1, le=2000)] = 8
    take_turns: bool = True
    augment: bool = True
    spliced: Annotated[float, Field(ge=0, lt=1)] = 0.0
    optimizer: Literal[Auto, OptimizerName] = "auto"
    lr: PositiveFloat | Auto = "auto"
    momentum: Annotated[float, Field(ge=0, lt=1)] = DEFAULT_MOMENTUM
    weight_decay: Annotated[float, Field(ge=0, allow_inf_nan=False)] | Auto = "auto"
    schedule: Literal[Auto, Schedule] = "auto"
    halve_every: StepCount = 0
    pretrain_steps: StepCount = 0
    pretrain_lr: PositiveFloat | Auto = "auto"
    clip: PositiveFloat | Literal[False] = False
    validations: Annotated[int, Field(ge=1, le=1000)] = 5
    include_validation: bool = False
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"


class ResolvedTrainParams(TrainParams):
    """Training parameters with no `auto` left, as `resolve_train_params` returns them."""

    episodes: int
    way: int
    query: int
    optimizer: OptimizerName
    lr: float
    weight_decay: float
    schedule: Schedule
    pretrain_lr: float
    device: Literal["cpu", "cuda", "mps"]
    precision: Literal["float32", "bfloat16"]

    def to_run_params(self) -> dict[str, Any]:
        """Return the values to record. Keys newer than release 0.3.0 are omitted at their implied values.

        Runs of one configuration therefore have the same parameters in every release.
        """
        implied_values = {
            "momentum": DEFAULT_MOMENTUM,
            "weight_decay": DEFAULT_WEIGHT_DECAYS[self.optimizer],
            "schedule": "step" if self.halve_every else "linear",
            "pretrain_steps": 0,
            "pretrain_lr": None if self.pretrain_steps else self.pretrain_lr,
        }
        if self.optimizer == "sgd":
            del implied_values["momentum"], implied_values["weight_decay"]
        return self.model_dump(
            exclude={key for key, value in implied_values.items() if getattr(self, key) == value}
        )
