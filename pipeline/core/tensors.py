"""Serializing and hashing tensors. The format is safetensors, so no stored file is ever unpickled."""

import hashlib
import json
from collections.abc import Mapping

import torch
from safetensors.torch import save
from torch import Tensor

SAFETENSORS_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def serialize_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """Return the content of a safetensors file."""
    return save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def deserialize_tensors(content: memoryview) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file as views of its writable `content`.

    `safetensors.torch.load` would copy them, which doubles the time and memory of loading a large encoder.

    Raises:
        ValueError: If the file is truncated or malformed.
    """
    data_offset = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(bytes(content[8:data_offset]))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        (start, end), dtype = entry["data_offsets"], SAFETENSORS_DTYPES[entry["dtype"]]
        if data_offset + end > len(content):
            raise ValueError(f"the file ends before the tensor {name!r} does")
        data = content[data_offset + start : data_offset + end]
        values = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        tensors[name] = values.view(entry["shape"])
    return tensors


def hash_serialized_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 that a safetensors file of `tensors` would have."""
    return hashlib.sha256(serialize_tensors(tensors)).hexdigest()


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Return a SHA-256 of the names, dtypes and values, without the copy that serializing makes."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def filter_state_dict_by_prefix(prefix: str, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the entries whose names start with `prefix`, without the prefix."""
    return {
        name.removeprefix(prefix): tensor for name, tensor in state_dict.items() if name.startswith(prefix)
    }
