"""Write a model as a directory that transformers loads.

    python -m bamboo export MODEL --out DIR

docs/public-models.md lists the transformers class that each kind of model becomes.
"""

from dataclasses import dataclass
from pathlib import Path

from bamboo import UserError
from bamboo.checkpoint import Checkpoint
from bamboo.hub.export import EXPORTABLE_KINDS, export_checkpoint
from bamboo.output_record import RECORD_NAME
from bamboo.pretrained import (
    HEADS_HELP,
    PIXELS_HELP,
    fold_probe_statistics,
    load_encoder,
    open_checkpoint,
)
from bamboo.reference_outputs import compute_encoder_output, outputs_match
from bamboo.standard_model import StandardModel
from bamboo.train.cli import run_cli
from bamboo.train.flags import flag, parse_flags


@dataclass
class Settings:
    model: str = flag("", "a run directory or a checkpoint")
    out: str = flag("", "output directory, which must be new or empty")
    pixels: str | None = flag(None, PIXELS_HELP)
    heads: int | None = flag(None, HEADS_HELP, minimum=1)


def check_is_standard(checkpoint: Checkpoint) -> None:
    """Raise unless the standard architecture computes what the model did when it was saved."""
    expected = checkpoint.reference_outputs
    if not expected:  # an older checkpoint is what model.py makes of it now
        expected = {"encoder": compute_encoder_output(load_encoder(checkpoint))}
    standard_model = StandardModel(checkpoint)
    compute_by_part = {
        "encoder": standard_model.compute_encoder_output,
        "head": standard_model.compute_head_output,
    }
    for part, expected_output in expected.items():
        try:
            is_standard = outputs_match(compute_by_part[part](), expected_output)
        except KeyError, RuntimeError:  # it has other weights
            is_standard = False
        if not is_standard:
            raise UserError(
                f"the {part} of {checkpoint.name} is not the standard one that transformers has, "
                "so an export would compute other outputs"
            )


def main(argv: list[str] | None = None) -> None:
    cfg = Settings(**parse_flags(Settings, __doc__, argv, positional=["model"]))
    output_directory = Path(cfg.out)
    if not cfg.out or any(path.name != RECORD_NAME for path in output_directory.glob("*")):
        raise UserError(f"--out must name a new or empty directory, not {cfg.out!r}")

    checkpoint = open_checkpoint(cfg.model, cfg.pixels, cfg.heads)
    if checkpoint.kind not in EXPORTABLE_KINDS:
        raise UserError(
            f"{cfg.model} is not an MAE, a language model, or an image or sequence classifier; "
            "fine-tune or --probe it first"
        )
    if checkpoint.config.block == "standard":  # the export rejects any other by its name
        check_is_standard(checkpoint)
    checkpoint.weights = fold_probe_statistics(checkpoint)
    class_name = export_checkpoint(checkpoint, output_directory)
    print(f"wrote {output_directory}; load it with transformers.{class_name}.from_pretrained")


if __name__ == "__main__":
    run_cli(main, memory_advice="the model must fit in RAM")
