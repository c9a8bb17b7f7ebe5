"""Each field of a settings dataclass is a command-line flag: `batch_size` is --batch-size."""

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

from bamboo import UserError

Flags = dict[str, Any]  # values by setting name; a recipe has this form too
Device = Literal["cpu", "cuda", "mps"]


@dataclass(frozen=True)
class FlagSpec:
    help: str = ""
    minimum: float = 0
    maximum: float = 1e9
    group: str = ""


def flag(default: Any, help: str, minimum: float = 0, maximum: float = 1e9, group: str = "") -> Any:
    """Return a dataclass field with its help text. `group` starts a new section of --help."""
    return field(default=default, metadata={"flag": FlagSpec(help, minimum, maximum, group)})


@dataclass
class ExecutionSettings:
    """How a result is computed, not which result. These may change when a run resumes."""

    out: str | None = flag(None, "output directory (default: a new one in runs/)", group="run")
    resume: bool = flag(False, "resume the run in --out even though the code has changed")
    save_every: int | None = flag(None, "steps between checkpoints (default: by time)", minimum=1)
    eval_every: int | None = flag(
        None, "steps between evaluations (default: 1 to 10 epochs)", minimum=1
    )
    watch: bool = flag(False, "plot each layer's token cosine similarity during training")
    encoding: str = flag("utf-8", "encoding of the tables and text files in --data")

    device: Device | None = flag(None, "device (default: the fastest one)", group="hardware")
    micro_batch: int | None = flag(
        None, "micro-batch size for gradient accumulation (default: what fits)", minimum=1
    )
    compile: bool | None = flag(None, "torch.compile each block (default: on CUDA)")
    threads: int | None = flag(None, "CPU threads per rank (default: cores / ranks)", minimum=1)
    workers: int | None = flag(None, "DataLoader workers per rank (default: as needed)")


@dataclass
class CommonSettings(ExecutionSettings):
    """The settings that every training script has."""

    precision: Literal["auto", "bf16", "fp32"] = flag(
        "auto", "bf16 is mixed precision; auto chooses it where the hardware supports it"
    )
    recipe: Literal["quick", "paper"] = flag(
        "quick", "hyperparameters for a laptop, or the published ones", group="recipe and seed"
    )
    size: Literal["base", "large", "huge"] | None = flag(
        None, "a depth and width from the paper's Table 2"
    )
    seed: int = flag(
        0, "random seed of the weights, data order, augmentation and masks", maximum=2**32 - 1
    )


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (--help lists the flags)")


def format_flag(setting_name: str) -> str:
    return "--" + setting_name.replace("_", "-")


def parse_flags(
    settings_class: type,
    description: str | None,
    argv: Sequence[object] | str | None,
    positional: Sequence[str] = (),
) -> Flags:
    """Return only the flags that `argv` gives. If `argv` is None, read the command line."""
    if isinstance(argv, str):
        argv = shlex.split(argv)
    arguments = None if argv is None else [str(argument) for argument in argv]
    parser = build_parser(settings_class, description, positional)
    namespace = parser.parse_intermixed_args(arguments)
    flags = {name: value for name, value in vars(namespace).items() if value not in (None, [])}

    for setting in fields(settings_class):  # an edited default is validated too
        validate_setting(setting, flags.get(setting.name, setting.default))
    if "steps" in flags and "epochs" in flags:
        raise UserError("give --steps or --epochs, not both")
    if flags.get("optimizer") in ("lars", "lion"):
        reject_flags(flags, ["beta2"], f"--optimizer {flags['optimizer']}")
    if "steps" in flags and hasattr(settings_class, "epochs"):
        flags["epochs"] = None  # --steps overrides a recipe's epochs
    return flags


def reject_flags(flags: Flags, names: Sequence[str], context: str) -> None:
    """Raise if `flags` has one of `names`, which `context` would silently ignore."""
    if flags.get("resume") and Path(flags.get("out", ""), "checkpoint.pt").exists():
        return  # that run may have been started with one
    for name in names:
        if name in flags:
            raise UserError(f"{format_flag(name)} does not apply to {context}")


def build_parser(
    settings_class: type, description: str | None, positional: Sequence[str]
) -> ArgumentParser:
    parser = ArgumentParser(
        usage=argparse.SUPPRESS,
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    # --help lists the positional arguments, then the script's own flags, then the common ones.
    settings = {setting.name: setting for setting in fields(settings_class)}
    script_names = [name for name in settings if not hasattr(CommonSettings, name)]
    ordered_names = dict.fromkeys([*positional, *script_names, *settings])

    group: argparse._ActionsContainer = parser
    for name in ordered_names:
        setting = settings[name]
        spec = get_flag_spec(setting)
        if spec.group:
            group = parser.add_argument_group(spec.group)
        help_text = spec.help
        if setting.default not in (None, "", ()):
            help_text += f" (default: {setting.default})"
        options = get_argparse_options(setting.type)
        options["help"] = help_text.replace("%", "%%")

        if name not in positional:
            group.add_argument(format_flag(name), **options)
            continue
        if "nargs" in options:
            options["default"] = []  # or argparse would require it
        elif setting.default:
            options["nargs"] = "?"
        group.add_argument(name, **options)
    return parser


def get_flag_spec(setting: Field[Any]) -> FlagSpec:
    """A plain dataclass field is a flag too, with no help text."""
    return setting.metadata.get("flag", FlagSpec())


def get_argparse_options(annotation: Any) -> dict[str, Any]:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):  # X | None
        return get_argparse_options(arguments[0])
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if origin is Literal:
        return {"choices": arguments, "type": str.lower}
    if origin is Sequence:
        return {"type": arguments[0], "nargs": "*"}
    metavars = {int: "N", float: "X"}
    return {"type": annotation, "metavar": metavars.get(annotation)}


def validate_setting(setting: Field[Any], value: Any) -> None:
    if isinstance(value, list | tuple):
        for item in value:
            validate_setting(setting, item)
        return
    if value in (None, ""):
        return

    name = format_flag(setting.name)
    spec = get_flag_spec(setting)
    options = get_argparse_options(setting.type)
    if "choices" in options and value not in options["choices"]:
        raise UserError(f"{name} must be one of {options['choices']}, not {value!r}")
    if options.get("type") is int and not isinstance(value, int):
        raise UserError(f"{name} must be an integer, not {value!r}")
    if isinstance(value, int | float) and not spec.minimum <= value <= spec.maximum:
        raise UserError(f"{name} must be from {spec.minimum} to {spec.maximum:.10g}, not {value}")
