"""Reading the file formats of earlier releases.

| format | release | change |
|---|---|---|
| 1, 2 | 0.1.0, 0.2.0 | |
| 3 | 0.3.0 | saved classifiers, seen.safetensors, `classifies_from`, `close_up` |
| 4 | | checksums, groups, thresholds, `convert_to_srgb`, `contrast_background`, `allow_int8` |
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.errors import InputError
from .config import FORMAT_VERSION
from .near_duplicates import HASH_SHAPE


def validate_format(config: Any, directory: Path) -> None:
    """Raise InputError unless this release reads the format of a parsed config.json."""
    version = config.get("format") if isinstance(config, dict) else None
    if version is None:
        raise InputError(
            f'{directory} holds no model: its config.json has no "format"; name a directory that '
            "`fewshot fit` saved"
        )
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{directory} has model format {version}, and this release reads 1 to {FORMAT_VERSION}; "
            "upgrade fewshot-pipeline"
        )


def has_checksums(config: dict[str, Any]) -> bool:
    """Return whether the format of a parsed config.json records checksums."""
    return config["format"] >= 4


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Convert a parsed config.json of any supported format to the current one."""
    if config["format"] < 3:
        config = _nest_zero_shot_keys(config) | {"unlisted": bool(config.get("training_classes"))}
        config = _disable_transform_steps(config, "close_up")
    if config["format"] < 4:
        config = _disable_transform_steps(config, "convert_to_srgb", "contrast_background")
        config |= {"allow_int8": False}
    return config | {"format": FORMAT_VERSION}


def migrate_classes(
    metadata: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Convert a classifier's class files. In format 3, each example is a group of its own."""
    if metadata["format"] >= 4:
        return metadata, tensors
    fingerprints = tensors["fingerprints"]
    blank_hashes = torch.zeros((len(fingerprints), *HASH_SHAPE), dtype=torch.int8)
    added = {"perceptual_hashes": blank_hashes, "declared_groups": fingerprints, "groups": fingerprints}
    no_thresholds = {"unknown": 0.0, "target_precision": 0.0, "operating_point": None}
    return metadata | no_thresholds | {"group_sources": [], "groups_enabled": True}, tensors | added


def _disable_transform_steps(config: dict[str, Any], *steps: str) -> dict[str, Any]:
    return config | {"preparation": config.get("preparation", {}) | dict.fromkeys(steps, False)}


def _nest_zero_shot_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 describe a zero-shot head in top-level keys, some of which may be absent."""
    config = dict(config)
    head = {
        "kind": "attributes",
        "names": config.pop("attributes", []),
        "space": config.pop("attribute_space", 0),
        "anchors": config.pop("attribute_anchors", 0),
        "discount": config.pop("attribute_discount", False),
    }
    return config | {"classifies_from": head} if head["names"] else config
