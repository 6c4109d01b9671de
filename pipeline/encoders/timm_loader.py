"""Loading timm models. timm takes seconds to import, so each function imports it on demand."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..core.io import read_json
from .hub import HUB_PREFIX, fetch_file, pin_source


@dataclass(frozen=True)
class TimmModelSpec:
    """A resolved timm model name."""

    identifier: str  # for `timm.create_model`: a registered name, `hf-hub:...` or `local-dir:...`
    model_name: str  # in timm's registry
    model_args: dict[str, Any]
    pretrained_config: dict[str, Any]

    @property
    def native_size(self) -> int:
        """The side length, in pixels, that the weights were trained at."""
        return max(self.pretrained_config["input_size"][1:])


def find_timm_model(name: str) -> TimmModelSpec:
    """Resolve a directory, a hub repository or a registered model name.

    Raises:
        FileNotFoundError: The directory or the repository's config does not exist.
        ValueError: timm has no model of this name.
    """
    import timm

    name = name.removeprefix("timm/")
    if os.path.isdir(name):
        identifier = f"local-dir:{name}"
        config, model_name, model_args = _read_local_config(name)
    elif name.startswith(HUB_PREFIX):
        if not fetch_file(name, "config.json"):
            raise FileNotFoundError("the repository has neither config.json nor open_clip_config.json")
        identifier = pin_source(name)
        repository = identifier.removeprefix(HUB_PREFIX)
        config, model_name, model_args = timm.models.load_model_config_from_hf(repository)
    elif "/" in name:
        raise FileNotFoundError("no such directory")
    elif registered_config := timm.get_pretrained_cfg(name):
        identifier, config, model_name, model_args = name, registered_config.to_dict(), name, {}
    else:
        raise ValueError("no such model")
    model_args.pop("num_classes", None)
    return TimmModelSpec(identifier, model_name, model_args, config)


def load_timm_network(name: str, size: int, **options: object) -> tuple[nn.Module, dict[str, Any]]:
    """Return a pretrained network without a classifier, and its architecture.

    A network that rejects `size` is loaded at its native size. The architecture then has a "size", to which
    the caller must resize the images. `options` are passed to `timm.create_model`.
    """
    spec = find_timm_model(name)
    spec = replace(spec, model_args=spec.model_args | options)
    config = spec.pretrained_config
    architecture = {"name": spec.model_name, "mean": list(config["mean"]), "std": list(config["std"])}
    load_args = {}
    if repository := config.get("hf_hub_id"):
        # Fetched here, since timm does not log the size of a download.
        weights_path = fetch_file(HUB_PREFIX + repository, "model.safetensors")
        architecture["source"] = source = pin_source(HUB_PREFIX + repository)
        load_args["pretrained_cfg_overlay"] = (
            {"file": str(weights_path), "custom_load": False}
            if weights_path
            else {"hf_hub_id": source.removeprefix(HUB_PREFIX)}
        )
    with suppress(RuntimeError, AssertionError, TypeError, ValueError):
        network, model_args = _load_at_size(spec, size, load_args)
        return network, architecture | {"options": model_args}
    network, model_args = _load_at_size(spec, spec.native_size, load_args)
    resize = {"size": spec.native_size} if spec.native_size != size else {}
    return network, architecture | {"options": model_args} | resize


def build_timm_network(architecture: dict[str, Any], size: int) -> nn.Module:
    """Build the network that `load_timm_network` returned, without pretrained weights."""
    model_name = architecture["name"]
    model_args = _add_input_size(model_name, architecture["options"], architecture.get("size", size))
    return _create_backbone(model_name, model_args)


def _load_at_size(
    spec: TimmModelSpec, size: int, load_args: dict[str, Any]
) -> tuple[nn.Module, dict[str, Any]]:
    """Return the network and the model arguments to store. A forward pass checks that it accepts `size`."""
    import timm

    model_args = dict(spec.model_args)
    if size != spec.native_size and getattr(
        timm.get_pretrained_cfg(spec.model_name), "fixed_input_size", False
    ):
        model_args["img_size"] = size
    arguments = _add_input_size(spec.model_name, model_args, size) | load_args | {"pretrained": True}
    network = _create_backbone(spec.identifier, arguments)
    with torch.no_grad():
        network.eval()(torch.zeros(1, spec.pretrained_config["input_size"][0], size, size))
    return network, model_args


def _add_input_size(model_name: str, model_args: dict[str, Any], size: int) -> dict[str, Any]:
    """Make `img_size` explicit. timm would take it from a checkpoint's config.json when loading, and from
    the registered default when rebuilding, and the two can differ."""
    import timm

    defaults = timm.get_pretrained_cfg(model_name)
    if not (defaults and defaults.fixed_input_size):
        return model_args
    accepts_any_size = model_args.get("dynamic_img_size") or model_args.get("strict_img_size") is False
    return {"img_size": defaults.input_size[-1] if accepts_any_size else size} | model_args


def _create_backbone(identifier: str, arguments: dict[str, Any]) -> nn.Module:
    import timm

    network: Any = timm.create_model(identifier, num_classes=0, **arguments)
    if getattr(network, "patch_embed", None) and getattr(network, "dynamic_img_size", False):
        network.patch_embed.dynamic_img_pad = True  # accept sizes that are not a multiple of the patch size
    return network


def _read_local_config(directory: str) -> tuple[dict[str, Any], str, dict[str, Any]]:
    """Return the pretrained config, model name and model arguments. timm's reader for this is private."""
    try:
        from timm.models._hub import load_model_config_from_path
    except ImportError:
        config = read_json(Path(directory, "config.json"))
        pretrained_config = config["pretrained_cfg"] | {"hf_hub_id": None}
        return pretrained_config, config["architecture"], config.get("model_args", {})
    return load_model_config_from_path(directory)
