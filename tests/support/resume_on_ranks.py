"""A script for torchrun: one uninterrupted run, and one that is interrupted and resumed.

Its arguments are train_vit.py's, and end with `--out DIRECTORY`. There it writes the two runs,
uninterrupted/ and resumed/, and collectives.json: the shape of each all-reduce of the first run,
and its cumulative number of pickled collectives after each step.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch.distributed as dist
from torch.profiler import profile

import train_vit
from bamboo.run import Run

INTERRUPTED_STEP = 4


def main():
    *argv, output_name = sys.argv[1:]
    output_directory = Path(output_name)
    end_step = Run.end_step
    pickled_counts = []

    def train(name):
        train_vit.main([*argv, str(output_directory / name)])

    def end_step_and_count(run):
        end_step(run)
        pickled_counts.append(all_gather.call_count + broadcast.call_count)

    def end_step_and_interrupt(run):
        end_step(run)
        if run.step == INTERRUPTED_STEP:
            raise KeyboardInterrupt

    with (
        patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as all_gather,
        patch.object(dist, "broadcast_object_list", wraps=dist.broadcast_object_list) as broadcast,
        patch.object(Run, "end_step", end_step_and_count),
        profile(record_shapes=True) as profiler,
    ):
        train("uninterrupted")
    if dist.get_rank() == 0:
        all_reduces = [event for event in profiler.events() if event.name == "gloo:all_reduce"]
        counts = {
            "all_reduce_shapes": [event.input_shapes[0] for event in all_reduces],
            "pickled_counts": pickled_counts,
        }
        (output_directory / "collectives.json").write_text(json.dumps(counts))

    with patch.object(Run, "end_step", end_step_and_interrupt), suppress(KeyboardInterrupt):
        train("resumed")
    train("resumed")


if __name__ == "__main__":
    main()
