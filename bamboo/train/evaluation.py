"""Combining the ranks' validation results."""

from statistics import fmean

from bamboo import UserError
from bamboo.terminal import warn_once
from bamboo.train.distributed import all_gather_list


def average_metrics(expected_count: int = 0, **local_values: list[float]) -> dict[str, float]:
    """Return each metric's mean over all ranks, from this rank's values, one for each example.

    `val_loss` is required. If it has fewer values than `expected_count`, the rest were unreadable.
    """
    values = {name: all_gather_list(local_values[name]) for name in local_values}
    example_count = len(values["val_loss"])
    if example_count == 0:
        raise UserError("none of the validation examples could be read")

    metrics = {name: fmean(values[name]) for name in values if values[name]}
    if example_count < expected_count:
        unreadable_count = expected_count - example_count
        warn_once(f"warning: the metrics exclude {unreadable_count} unreadable example(s)")
        metrics["unreadable"] = unreadable_count
    metrics["examples"] = example_count
    return metrics
