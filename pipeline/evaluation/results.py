"""Typed evaluation results. A field's alias is its key in results/evaluate/*.json and in JSON output."""

from collections.abc import Hashable
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

ALL_CLASSES_SETTING = "all_classes"  # the only setting of a split by image


class Record(BaseModel):
    """A part of a result."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    def to_json(self, *excluded_fields: str) -> dict[str, Any]:
        """Return the fields that are not None, under their JSON keys."""
        return self.model_dump(exclude=set(excluded_fields), exclude_none=True)


class NullableRecord(Record):
    """A record whose JSON has null for a field that was explicitly set to None."""

    @model_serializer(mode="wrap")
    def _serialize(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return handler(self) | {
            name: None for name in sorted(self.model_fields_set) if getattr(self, name) is None
        }


class Metrics(Record):
    """The metrics of one setting, as fractions."""

    accuracy: float
    ci95: (
        float  # the half-width of the accuracy's 95% interval; it includes class variance if classes are few
    )
    ci95_episodes: float | None = None  # over episodes alone, as papers report it
    calibration_error: float | None = None  # a one-class classifier has none
    unknown_auroc: float | None = None


class Samples(Record):
    """The values whose mean is a setting's accuracy. Two runs are paired if both hashes are equal."""

    selection_hash: Annotated[str, Field(alias="episodes")]  # of the episodes, or of the scored subset
    pixel_hash: Annotated[str | None, Field(alias="pixels")] = None  # not stored up to release 0.2.0
    unit: Annotated[str, Field(alias="samples")] = "episodes"  # or "images"
    accuracies: list[float]
    class_recalls: Annotated[list[float] | None, Field(alias="classes")] = None  # if classes are few
    groups: list[int] | None = None  # for images
    ci95: float | None = None  # for images, where `accuracies` do not determine it


class ExampleEpisode(Record):
    """One test episode, for display."""

    setting: str
    shot: int
    items: list[list[int]]  # [way, shot + query] indices into the test split
    predicted: list[list[int]]  # [way, query] class indices within the episode
    points: list[list[list[float]]]  # [way, shot + query, 2] PCA projection of the embeddings


class ConfusedPair(Record):
    """Two test classes, and the number of errors between them in either direction."""

    classes: list[int]
    error_count: Annotated[int, Field(alias="mistakes")]


class EpisodeErrors(Record):
    """The data of the report's error analysis."""

    episode: ExampleEpisode
    hardest_setting: Annotated[str, Field(alias="confused_in")]
    confusions: list[ConfusedPair]  # in `hardest_setting`


class EpisodicResult(Record):
    """The result of N-way K-shot episodes. `metrics` and `samples` are keyed by `Setting.name`."""

    metrics: dict[str, Metrics]
    samples: Annotated[dict[str, Samples], Field(alias="episodes")]
    verification: dict[str, float]  # `auroc` and `accuracy` on image pairs; empty if not evaluated
    errors: Annotated[EpisodeErrors, Field(alias="mistakes")]


class ClassScore(NullableRecord):
    """The recall and precision of one class."""

    image_count: Annotated[int, Field(alias="images")]
    recall: float
    precision: float | None = None  # None if the class was never predicted; not stored by release 0.3.0


class CoveragePoint(Record):
    """The fraction of images with a probability of at least `threshold`, and the accuracy on those."""

    threshold: float
    coverage: float
    precision: float


class PrecisionTarget(NullableRecord):
    """The fraction of images that can be accepted at a target precision."""

    precision: float
    coverage: float  # at `threshold`, or 0 without one
    threshold: float | None  # the lowest that passes the significance test of `find_operating_point`
    hindsight_coverage: float  # at the best threshold for these very images, so it is optimistic
    min_groups: int  # the test requires this many groups, even without an error


class Coverage(Record):
    """The trade-off between precision and coverage when low-probability predictions are rejected."""

    calibrated: bool  # whether the head of every fold was
    matches_fit: bool  # whether the thresholds are those that `fit` would store for the same images
    targets: list[PrecisionTarget]
    curve: list[CoveragePoint]  # by increasing coverage


class LearningCurvePoint(Record):
    """The balanced accuracy with at most `shot` examples per class."""

    shot: Annotated[int, Field(alias="examples")]
    accuracy: float


class Confusion(Record):
    """A nonzero off-diagonal entry of the confusion matrix."""

    label: Hashable
    predicted_label: Annotated[Hashable, Field(alias="taken_for")]
    image_count: Annotated[int, Field(alias="images")]


class NearestExample(Record):
    """An image in the support set of the fold that misclassified a similar image."""

    file: str
    row: int
    label: Hashable


class HeldOutPrediction(NamedTuple):
    """The most probable class of a scored image."""

    label: Hashable
    probability: float
    fold_index: int
    similarity: float | None = None  # to the examples of a one-class classifier


class Misclassification(Record):
    """A misclassified image. `row` indexes the examples, followed by the test images."""

    file: str
    row: int
    label: Hashable
    predicted_label: Annotated[Hashable, Field(alias="taken_for")]
    probability: float
    nearest_examples: list[NearestExample] | None = None  # of the predicted class, then of the true class


class DuplicatePair(Record):
    """Two near-duplicate images."""

    files: list[str]
    rows: list[int]


class Detection(Record):
    """How well a one-class classifier rejects all other classes. Each interval is the 95% limits."""

    normal_label: str
    auroc: float
    target_rate: float  # of false alarms, at which the examples set `threshold`
    threshold: float  # the similarity below which an image is rejected
    caught: float  # the fraction of the anomalies that is rejected
    caught_interval: list[float]
    false_alarms: float  # the fraction of the normal images that is rejected
    false_alarm_interval: list[float]
    hindsight_caught: float  # at the threshold that gives `target_rate` on the normal test images


class ClassResult(Record):
    """The result of classifying held-out images among all classes at once."""

    metrics: Metrics
    interval: list[float]  # the lower and upper 95% confidence limits of the balanced accuracy
    fold_count: Annotated[int, Field(alias="folds")]  # 0 for a test set
    image_count: Annotated[int, Field(alias="images")]
    image_accuracy: float | None = None
    group_count: Annotated[int | None, Field(alias="groups")] = None  # not stored by release 0.3.0
    group_sources: list[str] = []
    classes: dict[Hashable, ClassScore]
    unscored_labels: Annotated[list[Hashable], Field(alias="unscored")] = []
    learning_curve: Annotated[list[LearningCurvePoint], Field(alias="curve")] = []
    examples_per_class: Annotated[float, Field(alias="examples")]
    coverage: Coverage | None = None  # not stored by release 0.3.0
    detection: Detection | None = None  # for one class, where an anomaly is correct if it is rejected
    confusions: list[Confusion] = []  # by decreasing count
    errors: Annotated[list[Misclassification], Field(alias="mistakes")]  # by decreasing probability
    suspected_label_errors: Annotated[list[Misclassification], Field(alias="suspects")] = []  # a prefix
    near_duplicates: Annotated[list[DuplicatePair], Field(alias="near_copies")] = []
    # For each scored image: its class-weighted correctness, its row, its group and its prediction.
    sample_accuracies: Annotated[list[float], Field(alias="samples")] = []
    sample_rows: list[int] = []
    sample_groups: list[int] = []
    sample_predictions: list[HeldOutPrediction] = []
    leaked_files: Annotated[list[str] | None, Field(alias="left_out")] = None  # test images, not scored
    refitted: bool | None = None  # whether a saved classifier's head was replaced

    def details_to_json(self) -> dict[str, Any]:
        """Return all fields except the metrics and the per-image values."""
        return self.to_json(
            "metrics", "sample_accuracies", "sample_rows", "sample_groups", "sample_predictions"
        )

    def to_files(self, pixel_hash: str, selection_hash: str) -> dict[str, Any]:
        """Return the content of each stored file, by stem, as `EpisodicResult.to_json` does."""
        samples = Samples(
            selection_hash=selection_hash,
            pixel_hash=pixel_hash,
            unit="images",
            accuracies=self.sample_accuracies,
            groups=self.sample_groups,
            ci95=self.metrics.ci95,
        )
        return {
            "metrics": {ALL_CLASSES_SETTING: self.metrics.to_json()},
            "episodes": {ALL_CLASSES_SETTING: samples.to_json()},
            "verification": {},
            "mistakes": self.details_to_json(),
        }


type Result = EpisodicResult | ClassResult
RESULT_FILE_STEMS = ("metrics", "episodes", "verification", "mistakes")


def parse_result(files: dict[str, Any]) -> Result:
    """Parse the content of the `RESULT_FILE_STEMS` files. A `ClassResult` has no per-image values."""
    if metrics := files["metrics"].get(ALL_CLASSES_SETTING):
        return ClassResult.model_validate(files["mistakes"] | {"metrics": metrics})
    return EpisodicResult.model_validate(files)
