"""Benchmark Bamboo against its peers, the same models in transformers and timm.

    python tests/benchmark.py [ROW...] [--photos DIR] [--images DATA] [--corpus TEXT] [--glue DIR]

Run it on an idle machine; pytest does not collect it. Without a ROW it runs the rows that need
neither a download nor hours, and on a GPU only the training steps. A ratio above 1 means that
Bamboo is faster. docs/speed.md has the method and the results.
"""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from speed import components, inference, loading, losses, scaling, steps
from speed.hardware import IS_CUDA

from bamboo import UserError
from bamboo.train.cli import run_cli
from bamboo.train.flags import flag, parse_flags

# Each row is a function of the settings and a temporary directory that all rows share.
TRAINING_STEP_ROWS = {
    "mae": steps.benchmark_mae,
    "finetune": steps.benchmark_finetuning,
    "bert": steps.benchmark_bert,
    "quick": steps.benchmark_quick_recipes,
}
DEFAULT_CPU_ROWS = TRAINING_STEP_ROWS | {
    "loading": loading.benchmark_image_loading,
    "growth": scaling.benchmark_scaling,
    "muon": components.benchmark_muon,
    "attention": components.benchmark_attention,
    "blocks": components.benchmark_blocks,
}
ROWS = DEFAULT_CPU_ROWS | {
    "loss": losses.benchmark_time_to_loss,
    "tune": losses.tune_peer_learning_rates,
    "glue": steps.benchmark_glue,
    "analysis": inference.benchmark_analysis,
    "python": inference.benchmark_python_api,
    "tokenize": loading.benchmark_tokenization,
}


@dataclass
class Settings:
    rows: Sequence[str] = flag((), ", ".join(ROWS))
    photos: str | None = flag(None, "a directory of JPEG photos (default: 100 synthetic ones)")
    images: str | None = flag(None, "for `loss`: labeled images that no recipe was tuned on")
    corpus: str | None = flag(None, "for `loss` and `tokenize`: text that no recipe was tuned on")
    glue: str | None = flag(None, "for `glue`: the directory that contains SST-2/ and MRPC/")
    stages: Sequence[str] = flag(("mae", "vit", "bert"), "for `loss`, `tune` and `quick`")
    steps: int | None = flag(
        None, "for `loss` and `tune`: a peer's steps (default: the quick recipe's)", minimum=8
    )
    seeds: int = flag(3, "for `loss`: number of seeds", minimum=1)


def check_settings(cfg):
    for row in cfg.rows:
        if row not in ROWS:
            raise UserError(f"unknown row {row!r}; choose from {', '.join(ROWS)}")
    for stage in cfg.stages:
        if stage not in steps.SCRIPTS:
            raise UserError(f"unknown --stages {stage!r}; choose from {', '.join(steps.SCRIPTS)}")
    if "glue" in cfg.rows and not cfg.glue:
        raise UserError("row `glue` needs --glue, the directory that contains SST-2/ and MRPC/")


def main(argv=None):
    cfg = Settings(**parse_flags(Settings, __doc__, argv, positional=["rows"]))
    check_settings(cfg)
    if IS_CUDA:
        hardware = torch.cuda.get_device_name()
        default_rows = TRAINING_STEP_ROWS
    else:
        hardware = f"{torch.get_num_threads()} CPU threads"
        default_rows = DEFAULT_CPU_ROWS

    print(f"torch {torch.__version__} on {hardware}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for row in cfg.rows or default_rows:
            ROWS[row](cfg, Path(temporary_directory))


if __name__ == "__main__":
    run_cli(main)
