"""Copy a model for distribution: fp16 weights, without the optimizer state or the metric log.

python -m bamboo slim MODEL --out FILE.pt
"""

from dataclasses import dataclass, replace
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from bamboo import UserError
from bamboo.checkpoint import save_checkpoint
from bamboo.outputs import claim_outputs, open_output
from bamboo.pretrained import HEADS_HELP, PIXELS_HELP, open_checkpoint
from bamboo.train.cli import run_cli
from bamboo.train.flags import flag, parse_flags


@dataclass
class Settings:
    model: str = flag("", "a run directory or a checkpoint")
    out: str = flag("", "output file, which must not exist")
    pixels: str | None = flag(None, PIXELS_HELP)
    heads: int | None = flag(None, HEADS_HELP, minimum=1)


def compress_archive(path: Path) -> None:
    """Compress the zip archive at `path` in place. torch.save writes it uncompressed."""
    with ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with open_output(path) as file, ZipFile(file, "w", ZIP_DEFLATED) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)


def main(argv: list[str] | None = None) -> None:
    cfg = Settings(**parse_flags(Settings, __doc__, argv, positional=["model"]))
    output_path = Path(cfg.out)
    if not cfg.out or output_path.exists():
        raise UserError(f"--out must name a new file, not {cfg.out!r}")

    checkpoint = open_checkpoint(cfg.model, cfg.pixels, cfg.heads)  # drops the resume state
    half_weights = {}
    for name, tensor in checkpoint.weights.items():
        half_weights[name] = tensor.half()
        if not half_weights[name].isfinite().all():
            raise UserError(f"{cfg.model} has weights too large for half precision, in {name}")

    claim_outputs(output_path.parent, [output_path.name])
    save_checkpoint(replace(checkpoint, weights=half_weights), output_path)
    compress_archive(output_path)
    print(f"wrote {cfg.out}, {output_path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    run_cli(main, memory_advice="the model must fit in RAM")
