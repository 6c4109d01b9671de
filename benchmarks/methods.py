"""Agreement and speed of the built-in methods and easyfsl's, on the same embeddings.

easyfsl has neither ridge regression nor ANIL. Its `Finetune` is the test-time adaptation of Baseline++.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from easyfsl.methods import TIM, FewShotClassifier, Finetune, PrototypicalNetworks
from torch import Tensor

from benchmarks.tables import PublishOption, Row, format_percent, print_table
from pipeline.core.device import describe_device
from pipeline.core.process import configure_malloc_thresholds
from pipeline.data.episodes import load_episode_index
from pipeline.data.split import Split
from pipeline.methods import METHODS
from pipeline.methods.method import Setup
from pipeline.model.config import ModelParams, resolve_model_params
from pipeline.model.model import Model
from pipeline.model.scoring import SplitEmbeddings, split_support_and_queries
from pipeline.project.paths import MODEL_DIRECTORY, PREPARED_DIRECTORY, TEST_EPISODES_FILE
from pipeline.reporting.tables import format_setting

EASYFSL_METHODS = {"prototypical": PrototypicalNetworks, "baseline": Finetune, "tim": TIM}
EASYFSL_OPTION_NAMES = {
    "steps": "fine_tuning_steps",
    "lr": "fine_tuning_lr",
    "sharpness": "temperature",
    "certainty": "conditional_entropy_weight",
    "evenness": "marginal_entropy_weight",
}
EPISODE_COUNT = 100


def _compute_easyfsl_logits(
    method: FewShotClassifier, support: Tensor, labels: Tensor, queries: Tensor
) -> Tensor:
    logits = []
    for episode_support, episode_queries in zip(support, queries, strict=True):
        method.process_support_set(episode_support, labels)
        logits.append(method(episode_queries))
    return torch.stack(logits)


def time_predictions(compute_logits: Callable[..., Tensor], inputs: list[Tensor]) -> tuple[Tensor, float]:
    """Return the predictions, and the CPU time per episode in milliseconds."""
    support, labels, queries = inputs
    compute_logits(support[:2], labels, queries[:2])  # warm-up
    start = time.process_time()
    predictions = compute_logits(support, labels, queries).argmax(-1)
    return predictions, 1000 * (time.process_time() - start) / len(predictions)


def compare_method(name: str, embedding_dim: int, inputs: list[Tensor], targets: Tensor) -> Row:
    """Run both implementations of a method with the same options."""
    params = resolve_model_params(ModelParams(method=name), "drawings")
    method = METHODS[name](Setup(params, (embedding_dim, 1, 1), 1, params.options)).eval()
    options = {EASYFSL_OPTION_NAMES[key]: value for key, value in params.options.items()}
    baseline = EASYFSL_METHODS[name](**options, feature_normalization=2 if options else None)
    predictions, milliseconds = time_predictions(
        method.score_together if method.is_transductive else method, inputs
    )
    baseline_predictions, baseline_milliseconds = time_predictions(
        partial(_compute_easyfsl_logits, baseline), inputs
    )
    matches = predictions == targets, baseline_predictions == targets, predictions == baseline_predictions
    return [
        f"`{name}`, transductive" if method.is_transductive else f"`{name}`",
        *(format_percent(match.double().mean().item(), 2) for match in matches),
        f"{milliseconds:.2f}",
        f"{baseline_milliseconds:.2f}",
    ]


@torch.no_grad()
def main(
    project: Annotated[Path, typer.Argument(help="A project with a trained model and test episodes.")],
    publish: PublishOption = False,
) -> None:
    """Print the accuracy, agreement and time per episode of each method and its easyfsl counterpart."""
    configure_malloc_thresholds()
    model = Model.load(project / MODEL_DIRECTORY)
    embeddings = SplitEmbeddings(model, Split.load(project / PREPARED_DIRECTORY / "test"))
    rows = [["setting", "method", "fewshot %", "easyfsl %", "agreement %", "fewshot, ms", "easyfsl, ms"]]
    for episodes in load_episode_index(project / TEST_EPISODES_FILE):
        *inputs, targets = split_support_and_queries(
            embeddings[episodes.items[:EPISODE_COUNT]], episodes.shot
        )
        for name in EASYFSL_METHODS:
            rows.append(
                [format_setting(episodes.name), *compare_method(name, model.embedding_dim, inputs, targets)]
            )
    print_table("methods", rows, describe_device(model.device), publish)


if __name__ == "__main__":
    typer.run(main)
