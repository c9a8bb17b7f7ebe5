"""Reading weight files: safetensors and PyTorch's .bin, whole or sharded, valid or corrupt."""

import json
import pickle
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.commands import get_user_error
from support.hub_models import save_random_model

from bamboo import UserError
from bamboo.hub.weights import read_safetensors
from bamboo.pretrained import open_checkpoint


def save_sharded_safetensors(model, directory):
    model.save_pretrained(directory, max_shard_size="20KB")
    assert len(list(directory.glob("*.safetensors"))) > 1


def save_bin(model, directory):
    model.config.save_pretrained(directory)
    torch.save(model.state_dict(), directory / "pytorch_model.bin")


def save_half_precision_bin(model, directory):
    """OPT is published in this format, with its tied output matrix."""
    save_bin(model.half(), directory)


def save_sharded_bin(model, directory):
    model.config.save_pretrained(directory)
    state_dict = model.state_dict()
    weight_map = {name: f"{index % 2}.bin" for index, name in enumerate(state_dict)}
    for shard_name in set(weight_map.values()):
        shard = {name: state_dict[name] for name in state_dict if weight_map[name] == shard_name}
        torch.save(shard, directory / shard_name)
    write_shard_index(directory / "pytorch_model.bin.index.json", weight_map)


def write_shard_index(path, weight_map):
    path.write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture
def mixed_tensors():
    shapes_by_dtype = {
        torch.float64: (),
        torch.float32: (3,),
        torch.float16: (0, 2),
        torch.bfloat16: (2, 5),
        torch.int64: (1, 3, 1),
        torch.bool: (7,),
    }
    tensors = {}
    for dtype, shape in shapes_by_dtype.items():
        tensors[str(dtype)] = (9 * torch.randn(shape)).to(dtype)
    return tensors


@pytest.mark.parametrize(
    "save_model", [save_sharded_safetensors, save_bin, save_sharded_bin, save_half_precision_bin]
)
def test_every_file_format_gives_identical_weights(save_model):
    model = save_random_model("opt").half().float()  # so that half precision loses nothing
    model.save_pretrained("model")

    save_model(model, Path("other"))

    actual = open_checkpoint("other").weights
    expected = open_checkpoint("model").weights
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["model", "model/pytorch_model.bin"], ids=["directory", "file"])
def test_pickled_code_is_rejected_and_not_executed(name, tmp_path):
    marker_path = tmp_path / "executed"

    class CreatesFileWhenUnpickled:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    state_dict = save_random_model("gpt2").state_dict()
    Path("model/model.safetensors").unlink()
    state_dict["transformer.wte.weight"] = CreatesFileWhenUnpickled()
    torch.save(state_dict, "model/pytorch_model.bin")

    with pytest.raises(UserError, match=r"pytorch_model\.bin") as caught:
        open_checkpoint(name)

    assert isinstance(caught.value.__cause__, pickle.UnpicklingError)
    assert "\n" not in str(caught.value)
    assert not marker_path.exists()


def test_shard_outside_model_directory_is_rejected():
    save_random_model("gpt2")
    index_path = Path("model/model.safetensors.index.json")
    shard_path = Path("model/model.safetensors").rename("model/shard.safetensors")
    write_shard_index(index_path, {"wte.weight": "shard.safetensors"})
    open_checkpoint("model")

    shard_path.rename("shard.safetensors")
    write_shard_index(index_path, {"wte.weight": "../shard.safetensors"})

    assert "../shard.safetensors" in get_user_error(open_checkpoint, "model")


def test_git_lfs_pointer_error_names_file_and_command():
    save_random_model("vit")
    Path("model/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")

    message = get_user_error(open_checkpoint, "model")

    assert "model.safetensors" in message
    assert "git lfs pull" in message


def test_safetensors_reader_matches_library(mixed_tensors):
    path = Path("weights.safetensors")
    safetensors.torch.save_file(mixed_tensors, path, {"format": "pt"})

    torch.testing.assert_close(read_safetensors(path), mixed_tensors, rtol=0, atol=0)


def test_safetensors_truncated_at_any_byte_is_rejected(mixed_tensors):
    path = Path("weights.safetensors")
    contents = safetensors.torch.save(mixed_tensors, {"format": "pt"})

    for length in range(len(contents)):
        path.write_bytes(contents[:length])
        assert path.name in get_user_error(read_safetensors, path)


def test_safetensors_with_any_corrupt_byte_loads_or_raises_user_error(mixed_tensors):
    path = Path("weights.safetensors")
    contents = safetensors.torch.save(mixed_tensors, {"format": "pt"})
    rng = random.Random(0)

    for offset in range(len(contents)):
        corrupt_contents = bytearray(contents)
        corrupt_contents[offset] = rng.choice(b'0189-.,"[]{}e\xff')
        path.write_bytes(corrupt_contents)
        try:
            assert len(read_safetensors(path)) == len(mixed_tensors)
        except UserError as error:
            assert path.name in str(error)
