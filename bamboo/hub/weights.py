"""Weight files as the Hub stores them: safetensors or PyTorch's .bin, whole or in shards."""

from pathlib import Path

import torch
from torch import Tensor

from bamboo import UserError
from bamboo.hub.download import ModelDirectory, read_json
from bamboo.hub.extra import import_extra
from bamboo.train.serialization import read_torch_file

WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
QUANTIZED_DTYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
LFS_POINTER = b"version https://git-lfs"


def read_weights(directory: ModelDirectory) -> dict[str, Tensor]:
    path = directory.require_file(*WEIGHT_FILES)
    shard_names = [path.name]
    if path.suffix == ".json":
        weight_map = read_json(path).get("weight_map", {})
        shard_names = sorted({str(name) for name in weight_map.values()})

    tensors: dict[str, Tensor] = {}
    for shard_name in shard_names:
        if Path(shard_name).name != shard_name:
            raise UserError(f"{path} names a shard outside its directory: {shard_name}")
        tensors |= read_weights_file(directory.require_file(shard_name))
    return tensors


def read_weights_file(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    if path.suffix == ".safetensors":
        return read_safetensors(path)
    return read_torch_file(path)


def read_safetensors(path: Path) -> dict[str, Tensor]:
    safetensors = import_extra("safetensors", f"reading {path}")
    try:
        # With a memory map, the model would change or crash if the file were overwritten.
        with safetensors.safe_open(path, framework="pt", backend="pread") as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is corrupt or truncated: {error}") from error
    for name, tensor in tensors.items():
        if tensor.dtype in QUANTIZED_DTYPES:
            raise UserError(f"{path} has {name} in {tensor.dtype}; use unquantized weights")
    return tensors


def serialize_safetensors(tensors: dict[str, Tensor]) -> bytes:
    """Return the contents of a safetensors file with `tensors` in float32."""
    safetensors_torch = import_extra("safetensors.torch", "export")
    # The library rejects views of one tensor, which the query, key and value matrices are.
    copies = {name: tensor.float().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors_torch.save(copies, metadata={"format": "pt"})
