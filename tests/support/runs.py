"""Reading and comparing run directories and models."""

import json
import time

import pytest
import torch


def read_checkpoint(run_directory):
    """Return the checkpoint as the dict that is stored, without migrating it."""
    return torch.load(run_directory / "checkpoint.pt", weights_only=True)


def read_result(run_directory):
    return json.loads((run_directory / "result.json").read_text())


def read_log(run_directory):
    """Return the entries of log.jsonl without their timings, which differ from run to run."""
    entries = []
    for line in (run_directory / "log.jsonl").read_text().splitlines():
        entry = json.loads(line)
        entries.append({key: value for key, value in entry.items() if "second" not in key})
    return entries


def read_adam_moments(run_directory):
    """Return AdamW's first moments: a weighted sum of every step's gradient."""
    states = read_checkpoint(run_directory)["optimizer"]["AdamW"]["state"]
    return [state["exp_avg"] for state in states.values()]


def assert_same_weights(first_directory, second_directory, atol=0.0):
    first_weights = read_checkpoint(first_directory)["model"]
    second_weights = read_checkpoint(second_directory)["model"]
    torch.testing.assert_close(first_weights, second_weights, rtol=0, atol=atol)


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def randomize_parameters(model, std=0.2):
    """Add noise to every parameter. Biases of 0 and gains of 1 would mask a swap of two tensors."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(std * torch.randn_like(parameter))
    return model


def read_directory_bytes(directory):
    """Return the contents of each file, to check later that nothing was written."""
    return {path: path.read_bytes() for path in directory.iterdir()}


def count_log_entries(run_directory):
    """Return the number of lines of log.jsonl, which a run in progress may not have created yet."""
    path = run_directory / "log.jsonl"
    if not path.exists():
        return 0
    return len(path.read_bytes().splitlines())


def wait_for_log_entries(run_directory, process, count=1):
    """Poll until the subprocess `process` has logged `count` entries. Fail if it exits first."""
    while count_log_entries(run_directory) < count:
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def assert_equivalent_training(actual_directory, expected_directory):
    """Assert that two AdamW runs on `images_path` agree up to floating-point rounding."""
    torch.testing.assert_close(
        read_adam_moments(actual_directory),
        read_adam_moments(expected_directory),
        rtol=1e-3,
        atol=1e-6,
    )
    entry_pairs = zip(read_log(actual_directory), read_log(expected_directory), strict=True)
    for actual_entry, expected_entry in entry_pairs:
        assert actual_entry == pytest.approx(expected_entry, rel=1e-5), actual_entry

    actual = read_result(actual_directory)
    expected = read_result(expected_directory)
    assert actual["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-5), actual["val_loss"]
    assert actual["examples"] == expected["examples"] == 101
