"""Grouping runs that differ only in their seed, and finding the parameters that distinguish the groups."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from ..core.constants import CurvePoint
from ..core.io import hash_values

MISSING_VALUE = "-"
SHORT_HASH_LENGTH = 7
MIN_SEED_COUNT = 3  # for an interval over seeds; with 2, Student's t is 12.7 standard errors


class Task(NamedTuple):
    """What is classified. Accuracies on different tasks are not compared."""

    description: str = ""  # such as "6 classes"
    digest: str = ""  # separates tasks with the same description


@dataclass
class Scores:
    """The per-sample accuracies of one setting, for one or more seeds."""

    values: np.ndarray  # [seeds, samples]
    unit: str  # what a sample is: "episodes", "images" or "classes"
    pairing_key: str  # equal only for the same samples of the same images
    image_half_width: float | None = None  # the first seed's Wilson interval, if the samples are images
    class_recalls: np.ndarray | None = None  # [seeds, classes], if the interval includes class variance
    image_groups: list[int] | None = None
    task: Task = field(default_factory=Task)

    def __post_init__(self) -> None:
        # If the seed has no effect, as with a frozen encoder, the seeds are not independent samples.
        if (self.values == self.values[0]).all():
            self.values = self.values[:1]

    @classmethod
    def stack_seeds(cls, scores: list[Self]) -> Self:
        """Combine the scores of runs that differ only in their seed."""
        recalls = [item.class_recalls for item in scores if item.class_recalls is not None]
        values = np.vstack([item.values for item in scores])
        return replace(scores[0], values=values, class_recalls=np.vstack(recalls) if recalls else None)

    @property
    def has_enough_seeds(self) -> bool:
        return len(self.values) >= MIN_SEED_COUNT

    @property
    def seed_means(self) -> np.ndarray:
        return self.values.mean(1)

    @property
    def sample_means(self) -> np.ndarray:
        return self.values.mean(0)

    @property
    def class_means(self) -> list[np.ndarray]:
        """The mean recalls as a list of zero or one samples, for `compute_ci_half_width`."""
        return [] if self.class_recalls is None else [self.class_recalls.mean(0)]


class InputHash(NamedTuple):
    """The content hash of a run's input, such as its test images."""

    digest: str
    parameter_prefixes: tuple[str, ...]  # of the parameters and other inputs that can change it


@dataclass
class Run:
    """One model, with its test or its validation scores."""

    name: str
    seed: int
    resolved_params: dict[str, Any]  # without the seed
    scores: dict[str, Scores]  # by setting
    inputs: dict[str, InputHash] = field(default_factory=dict)
    requested_params: dict[str, Any] = field(default_factory=dict)  # as in params.yaml
    environment: dict[str, str] = field(default_factory=dict)  # code, library versions and hardware
    curves: dict[str, list[CurvePoint]] = field(default_factory=dict)
    validation_accuracies: dict[str, float] = field(default_factory=dict)  # by zero-shot class split, or ""

    @property
    def score_hash(self) -> str:
        return hash_values({setting: scores.values.tolist() for setting, scores in self.scores.items()})


@dataclass
class RunGroup:
    """Runs of one configuration: a row of a comparison."""

    runs: list[Run]
    distinguishing_params: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        present = {key: value for key, value in self.distinguishing_params.items() if value != MISSING_VALUE}
        return format_params(present or self.distinguishing_params)

    @property
    def experiment_names(self) -> list[str]:
        return list(dict.fromkeys(run.name for run in self.runs))

    @property
    def runs_by_seed(self) -> dict[int, Run]:
        """One run for each seed. Repetitions of a seed within a group have identical scores."""
        return {run.seed: run for run in self.runs}

    @property
    def scores(self) -> dict[str, Scores]:
        """The scores of all seeds, by setting."""
        runs = self.runs_by_seed.values()
        return {name: Scores.stack_seeds([run.scores[name] for run in runs]) for name in self.runs[0].scores}

    @property
    def validation_accuracies(self) -> dict[str, float]:
        """The means over the seeds of `Run.validation_accuracies`."""
        accuracies = [run.validation_accuracies for run in self.runs_by_seed.values()]
        names = [name for name in accuracies[0] if all(name in values for values in accuracies)]
        return {name: float(np.mean([values[name] for values in accuracies])) for name in names}

    def list_confounders(self) -> list[str]:
        """Return the environment keys that vary, where no shared seed shows that they have no effect."""
        partitions = _merge_equivalent(_partition_by_environment(self.runs))
        return _list_varying_keys([runs[0].environment for runs in partitions])


def group_runs(runs: list[Run]) -> list[RunGroup]:
    """Group runs by parameters and inputs, in order of first appearance.

    Most changes of environment affect no result, so they split a group only if one seed gave different
    scores. Groups are merged if a shared seed gave the same scores, and newer code only added parameters.
    """
    by_configuration: dict[str, list[Run]] = {}
    for run in runs:
        by_configuration.setdefault(hash_values(run.resolved_params, run.inputs), []).append(run)
    partitions: list[list[Run]] = []
    for members in by_configuration.values():
        if _has_seed_conflict(members):
            partitions += _merge_equivalent(_partition_by_environment(members))
        else:
            partitions.append(members)
    indices = {id(run): index for index, run in enumerate(runs)}
    groups = [
        RunGroup(sorted(members, key=lambda run: indices[id(run)]))
        for members in _merge_equivalent(partitions)
    ]
    groups.sort(key=lambda group: indices[id(group.runs[0])])
    _assign_distinguishing_params(groups)
    return groups


def _has_seed_conflict(runs: list[Run]) -> bool:
    """Return whether two runs have the same seed and different scores."""
    return len({(run.seed, run.score_hash) for run in runs}) > len({run.seed for run in runs})


def _partition_by_environment(runs: list[Run]) -> list[list[Run]]:
    """A seed that is not reproducible within one environment, as on a GPU, starts another partition."""
    partitions: list[list[Run]] = []
    for run in runs:
        for members in partitions:
            if members[0].environment == run.environment and not _has_seed_conflict([*members, run]):
                members.append(run)
                break
        else:
            partitions.append([run])
    return partitions


def _merge_equivalent(partitions: list[list[Run]]) -> list[list[Run]]:
    merged: list[list[Run]] = []
    for members in partitions:
        for earlier in list(merged):
            if _are_equivalent(earlier, members):
                members = earlier + members
                merged = [runs for runs in merged if runs is not earlier]
        merged.append(members)
    return merged


def _are_equivalent(left: list[Run], right: list[Run]) -> bool:
    def is_compatible(first: Run, second: Run) -> bool:
        params, other_params = first.resolved_params, second.resolved_params
        return (
            first.inputs == second.inputs
            and all(params[key] == other_params[key] for key in params.keys() & other_params.keys())
            # Only a different version of the code can have added a parameter.
            and (params == other_params or first.environment != second.environment)
        )

    return (
        all(is_compatible(*pair) for pair in product(left, right))
        and not {run.seed for run in left}.isdisjoint(run.seed for run in right)
        and not _has_seed_conflict(left + right)
    )


def _assign_distinguishing_params(groups: list[RunGroup]) -> None:
    """Add columns until every row is unique: parameters, then inputs, then the environment."""
    runs = [group.runs[0] for group in groups]
    if len(groups) == 1:
        params = runs[0].resolved_params
        groups[0].distinguishing_params = {key: params[key] for key in params if key.endswith(".method")}
        return
    requested_keys = _list_varying_keys([run.requested_params for run in runs])
    _add_parameter_columns(groups, requested_keys)
    _add_input_columns(groups, requested_keys)
    for key in _list_varying_keys([run.environment for run in runs]):
        if _is_informative(groups, values := [run.environment.get(key, MISSING_VALUE) for run in runs]):
            _add_column(groups, key, values)
    if _is_informative(groups, range(len(groups))):
        names = [group.name for group in groups]
        _add_column(groups, "repeat", (names[: index + 1].count(name) for index, name in enumerate(names)))


def _add_parameter_columns(groups: list[RunGroup], requested_keys: list[str]) -> None:
    """Show every resolved parameter that differs. Those resolved from `auto` come last."""
    params = [
        {key: value for run in group.runs for key, value in run.resolved_params.items()} for group in groups
    ]
    for key in sorted(_list_varying_keys(params), key=lambda key: key not in requested_keys):
        _add_column(groups, key, (group_params.get(key) for group_params in params))


def _add_input_columns(groups: list[RunGroup], requested_keys: list[str]) -> None:
    """Show a changed input by the parameters that changed it, or else by its hash."""
    runs = [group.runs[0] for group in groups]
    for name in _list_varying_keys([run.inputs for run in runs]):
        prefixes = next(run.inputs[name].parameter_prefixes for run in runs if name in run.inputs)
        for key in requested_keys:
            values = [_format_value(run.requested_params.get(key)) for run in runs]
            is_new = key not in groups[0].distinguishing_params
            if is_new and key.startswith(prefixes) and len(set(values) - {MISSING_VALUE}) > 1:
                _add_column(groups, key, values)
        digests = [
            run.inputs[name].digest[:SHORT_HASH_LENGTH] if name in run.inputs else None for run in runs
        ]
        if _is_informative(groups, digests, (*prefixes, name)):
            _add_column(groups, name, digests)


def _add_column(groups: list[RunGroup], key: str, values: Iterable[object]) -> None:
    for group, value in zip(groups, values, strict=True):
        group.distinguishing_params[key] = _format_value(value)


def _is_informative(
    groups: list[RunGroup], values: Sequence[object], prefixes: tuple[str, ...] = ("",)
) -> bool:
    """Return whether `values` separate any groups that are equal in the columns starting with `prefixes`."""
    rows = [
        tuple(value for key, value in group.distinguishing_params.items() if key.startswith(prefixes))
        for group in groups
    ]
    return len(set(zip(rows, values, strict=True))) > len(set(rows))


def _list_varying_keys(mappings: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if any(mapping.get(key) != mappings[0].get(key) for mapping in mappings)]


def format_params(params: Mapping[str, object]) -> str:
    """Format parameters as in "model.distance=cosine, seed=1"."""
    return ", ".join(f"{key}={_format_value(value)}" for key, value in params.items())


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_value, value))
    if isinstance(value, bool):
        return str(value).lower()
    return MISSING_VALUE if value is None else str(value)
