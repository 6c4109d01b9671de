"""Exporting a classifier as one ONNX file that maps pixels to class probabilities.

The file has one output, and `labels[probabilities.argmax()]` is the label that `predict` gives. For that, a
classifier with stored thresholds has an extra last column with the label "". A rejected image has its top
probability in that column, and 0 in the others.
"""

import io
import json
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ..core.errors import InputError, summarize_error
from ..core.io import write_atomically
from ..encoders.pretrained import PretrainedEncoder
from ..model.anomaly import AnomalyHead
from ..model.head import Head
from ..model.model import Model
from ..model.open_set import combine_cosines, normalize_feature_groups
from .output import REJECTED_LABEL

if TYPE_CHECKING:
    from onnx import ModelProto

TOLERANCE = 0.002  # absolute, between ONNX Runtime and PyTorch, for probabilities and similarities


@torch.no_grad()
def export_onnx(model: Model, head: Head, output_path: Path) -> None:
    """Export a head with its encoder and thresholds, and verify the graph with ONNX Runtime.

    Args:
        model: On the CPU.
        head: Fitted on that model's embeddings.
        output_path: Written only if verification passes. Its metadata holds `labels`, `preparation`,
            `unknown` and `target_precision`.

    Raises:
        InputError: If the head has one class and no rejection threshold, the extra `onnx` is missing, or
            the export or its verification fails.
    """
    if len(head.examples.labels) == 1 and not head.false_rejection_rate:
        raise InputError(
            "without a rejection threshold, a one-class classifier would accept every image; store one with "
            "`fewshot edit DIR --unknown 0.05`"
        )
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError(
            'export needs the extra `onnx`: pip install ".[onnx]" in fewshot-pipeline. Use Python 3.14, '
            "since onnxruntime has no build for 3.15 yet"
        )
    model, head = deepcopy((model, head))  # other threads may be using the caller's model
    wrapper_class = AnomalyExportWrapper if isinstance(head, AnomalyHead) else OnnxExportWrapper
    module, transform = wrapper_class(model, head).float().eval(), model.config.preparation
    pixels = torch.from_numpy(
        np.random.default_rng(0).integers(256, size=(3, *transform.shape), dtype=np.uint8)
    )
    expected = module(pixels)[1:]  # also fills the head's cached properties, which cannot be traced
    onnx_model = _convert_module(module, pixels[:2])
    _verify_outputs(onnx_model, pixels, expected)
    del onnx_model.graph.output[1:]
    metadata = {
        "labels": head.examples.labels + [REJECTED_LABEL] * module.has_thresholds,
        "preparation": transform.model_dump(),
        "unknown": head.false_rejection_rate,
        "target_precision": head.target_precision,
    }
    for key, value in metadata.items():
        onnx_model.metadata_props.add(key=key, value=json.dumps(value))
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(onnx_model.SerializeToString())


class OnnxExportWrapper(nn.Module):
    """Maps preprocessed images, uint8 [N, size, size, channels], to the file's output.

    The further outputs are the values that the thresholds apply to. They are only for verification.
    """

    def __init__(self, model: Model, head: Head) -> None:
        super().__init__()
        self.model, self.head = model, head
        self.has_thresholds = bool(head.false_rejection_rate or head.target_precision)
        if head.false_rejection_rate:
            thresholds = head.compute_thresholds(head.false_rejection_rate)
            self.min_similarities = thresholds.masked_fill(head.examples.class_sizes == 0, -math.inf)
            self.support = normalize_feature_groups(head.examples.embeddings, head.scorer.feature_group_count)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        embeddings = self._embed_pixels(pixels)
        with _ConstantFoldingMode():
            probabilities = self.head.compute_probabilities(embeddings, at_once=True)
        if not self.has_thresholds:
            return [probabilities, probabilities]
        confidences, classes = probabilities.max(1)
        is_rejected, scores = confidences < self.head.min_probability, [probabilities]
        if self.head.false_rejection_rate:
            scores.append(similarities := self._compute_similarity(embeddings, classes))
            is_rejected = is_rejected | (similarities < self.min_similarities[classes])
        columns = [probabilities * ~is_rejected[:, None], (confidences * is_rejected)[:, None]]
        return [torch.cat(columns, dim=1), *scores]

    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        """Compute `Model.embed`, with its dihedral transforms written as flips and transposes."""
        images, embeddings = pixels.permute(0, 3, 1, 2).float() / 255, []
        for view in self.model.config.views:
            is_mirrored, rotation_count = divmod(view, 4)
            rotated = images
            for _ in range(rotation_count):
                rotated = rotated.flip(3).transpose(2, 3)
            embeddings.append(self.model.encoder(rotated.flip(3) if is_mirrored else rotated).flatten(1))
        return torch.cat(embeddings, dim=1)

    def _compute_similarity(self, embeddings: Tensor, classes: Tensor) -> Tensor:
        """Compute `Head.compute_similarity`, with a mask in place of its loop over the classes."""
        cosines = normalize_feature_groups(embeddings, len(self.support)) @ self.support.mT
        is_other_class = self.head.examples.targets != classes[:, None]
        return combine_cosines(cosines.masked_fill(is_other_class, -1).amax(2))


class _ConstantFoldingMode(TorchFunctionMode):
    """Runs operations on the head's own tensors eagerly, so that a method may branch on its labels."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.cdist:
            function = _compute_pairwise_distances
        leaves = tree_leaves((args, kwargs))
        is_traced = any(isinstance(leaf, FakeTensor | torch.SymInt) for leaf in leaves)
        with nullcontext() if is_traced else _disable_current_modes():
            return function(*args, **(kwargs or {}))


def _compute_pairwise_distances(first: Tensor, second: Tensor, p: float = 2.0, **_: str) -> Tensor:
    """Compute `torch.cdist`, which the exporter cannot translate."""
    return torch.linalg.vector_norm(first[..., None, :] - second[..., None, :, :], p, dim=-1)


class AnomalyExportWrapper(OnnxExportWrapper):
    """Matches each image's patches with the memory bank, in place of embedding it."""

    head: AnomalyHead

    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        encoder = cast(PretrainedEncoder, self.model.encoder)
        return self.head.match_patches(encoder.extract_patches(pixels.permute(0, 3, 1, 2).float() / 255))

    def _compute_similarity(self, embeddings: Tensor, classes: Tensor) -> Tensor:
        return self.head.compute_similarity(embeddings, classes[:, None])[:, 0]


def _convert_module(module: nn.Module, pixels: Tensor) -> ModelProto:
    from onnxscript import opset20

    def translate_signbit(values: Any) -> Any:
        return opset20.Less(values, cast(Any, 0.0))

    try:
        with _suppress_exporter_messages():
            program = torch.onnx.export(
                module,
                (pixels,),
                input_names=["pixels"],
                output_names=["probabilities"],
                dynamic_shapes=({0: "images"},),
                custom_translation_table={torch.ops.prims.signbit.default: translate_signbit},
                opset_version=opset20.version,
                verbose=False,
            )
    except RuntimeError as error:
        cause = summarize_error(error.__cause__ or error)
        raise InputError(f"this model uses an operation that cannot be exported to ONNX ({cause})") from None
    assert program
    onnx_model = program.model_proto
    for node in onnx_model.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
    return onnx_model


def _verify_outputs(onnx_model: ModelProto, pixels: Tensor, expected: list[Tensor]) -> None:
    """Tracing can silently produce a wrong graph, so run it at another batch size."""
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(onnx_model.SerializeToString())
        _, *actual = session.run(None, {"pixels": pixels.numpy()})
        for pair in zip(actual, expected, strict=True):
            np.testing.assert_allclose(*pair, atol=TOLERANCE)
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise InputError(
            f"the ONNX model does not reproduce the classifier's outputs ({summarize_error(error)})"
        ) from None


@contextmanager
def _suppress_exporter_messages() -> Iterator[None]:
    exporter_logger = logging.getLogger("torch.onnx")
    previous_level = exporter_logger.level
    exporter_logger.setLevel(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(io.StringIO()),
        ):  # a failure prints the graph
            yield
    finally:
        exporter_logger.setLevel(previous_level)
