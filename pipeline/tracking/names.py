"""Naming runs and logged models by the parameters that differ from the defaults.

MLflow's legends show only a run's name, and its table forgets a shared view's columns on reload. The name
therefore starts with the parameters that vary between runs.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from mlflow.entities import Run
from mlflow.utils.mlflow_tags import MLFLOW_RUN_NAME

from .records import EXPERIMENT_TAG, stringify_values

CHANGED_PARAMS_TAG = "changed_params"
GENERATED_NAME_TAG = "generated_name"  # a run with any other name was renamed by the user
MAX_NAME_LENGTH = 200  # MLflow's SQL schema allows 250 characters
MAX_EXPERIMENT_LENGTH = 50
IMPLIED_SECTIONS = ("model", "zero_shot", "train")  # omitted from keys, and listed first in this order
# MLflow rejects these characters in the name of a logged model.
MODEL_NAME_TRANSLATION = str.maketrans("/:.%", "____", "\"'")


@dataclass
class RunConfiguration:
    """The parameters that a run's name is derived from."""

    params: dict[str, str]  # with `auto` resolved
    changed_params: dict[str, str]  # the values of params.yaml that differ from the defaults

    @classmethod
    def from_values(cls, params: Mapping[str, object], changed_params: Mapping[str, object]) -> Self:
        return cls(stringify_values(params), stringify_values(changed_params))

    @classmethod
    def from_run(cls, run: Run) -> Self:
        return cls(run.data.params, json.loads(run.data.tags.get(CHANGED_PARAMS_TAG, "{}")))

    def format_name(self, varied_keys: Sequence[str] = (), experiment: str = "") -> str:
        """Format a name such as "distance=cosine, lr=0.01, prototypical (trial)", `varied_keys` first."""
        values = self.params | self.changed_params
        keys = dict.fromkeys([*varied_keys, *sorted(self.changed_params, key=_rank_key)])
        parts = [f"{_shorten_key(key)}={values[key]}" for key in keys if key in values]
        if "zero_shot.method" in values:  # the data set identifies it better than the constant parameters do
            title = f"zero-shot {values['zero_shot.method']} on {values['zero_shot.data']}"
            parts.insert(len(values.keys() & varied_keys), title)
        elif "model.method" not in keys:
            parts.append(values["model.method"])
        suffix = f" ({_truncate_text(experiment, MAX_EXPERIMENT_LENGTH)})" if experiment else ""
        return _truncate_text(", ".join(parts), MAX_NAME_LENGTH - len(suffix)) + suffix

    def format_model_name(self) -> str:
        return self.format_name().translate(MODEL_NAME_TRANSLATION)


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def _rank_key(key: str) -> int:
    section = key.partition(".")[0]
    return IMPLIED_SECTIONS.index(section) if section in IMPLIED_SECTIONS else len(IMPLIED_SECTIONS)


def _shorten_key(key: str) -> str:
    section, _, name = key.partition(".")
    return name if section in IMPLIED_SECTIONS else key


def create_name_tags(name: str) -> dict[str, str]:
    """Return the tags that set a run's name, and mark it as generated."""
    return {MLFLOW_RUN_NAME: name, GENERATED_NAME_TAG: name}


def has_generated_name(run: Run) -> bool:
    """Check that the user has not renamed the run."""
    name, tags, params = run.info.run_name, run.data.tags, defaultdict(str, run.data.params)
    if GENERATED_NAME_TAG in tags:
        return name == tags[GENERATED_NAME_TAG]
    return name.removesuffix(f" ({tags.get(EXPERIMENT_TAG)})") in (  # the names up to release 0.3.0
        f"{params['model.method']}, seed {params['seed']}",
        f"zero-shot {params['zero_shot.method']} on {params['zero_shot.data']}",
    )


def list_varied_keys(runs: list[Run]) -> list[str]:
    """List the params that differ between `runs`, which are newest first.

    The most recently varied come first, so that the latest sweep leads, and `seed` comes last.
    """
    newest_values: dict[str, str] = {}
    run_index_by_key: dict[str, int] = {}
    for run_index, configuration in enumerate(map(RunConfiguration.from_run, runs)):
        for key, value in (configuration.changed_params | configuration.params).items():
            if newest_values.setdefault(key, value) != value:
                run_index_by_key.setdefault(key, run_index)
    return sorted(
        run_index_by_key, key=lambda key: (key == "seed", run_index_by_key[key], _rank_key(key), key)
    )


def list_swept_keys(runs: list[Run]) -> list[str]:
    """List the varied params that the user set, without those that only follow from `auto`."""
    # Releases up to 0.3.0 did not record which params the user set.
    legacy_runs = [run for run in runs if CHANGED_PARAMS_TAG not in run.data.tags]
    requested_keys = {"model.method", *list_varied_keys(legacy_runs)}
    requested_keys.update(*(RunConfiguration.from_run(run).changed_params for run in runs))
    return [key for key in list_varied_keys(runs) if key in requested_keys]
