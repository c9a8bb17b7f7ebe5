"""The launcher: `bamboo study`, `bamboo export`, or `bamboo pretrain_mae` for any script."""

import filecmp
import sys
from pathlib import Path

from bamboo.files import PACKAGE_DIRECTORY, SCRIPTS_DIRECTORY
from bamboo.imports import is_bamboo_model, run_script

STUDIES = ("study", "map", "blocks", "table4")
MODEL_COMMANDS = ("predict", "slim", "export")
STAGES = ("pretrain_mae", "train_vit", "pretrain_bert", "finetune", "analyze")


def find_commands() -> dict[str, Path]:
    paths = [PACKAGE_DIRECTORY / "studies" / f"{name}.py" for name in STUDIES]
    paths += [PACKAGE_DIRECTORY / "commands" / f"{name}.py" for name in MODEL_COMMANDS]
    paths += [SCRIPTS_DIRECTORY / f"{name}.py" for name in STAGES]
    paths += sorted(SCRIPTS_DIRECTORY.glob("examples/*.py"))
    return {path.stem: path for path in paths}


def main() -> None:
    commands = find_commands()
    usage = f"usage: bamboo {{{','.join(commands)}}} [--help] ..."
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        print(usage)
        return
    name = sys.argv.pop(1).removesuffix(".py")
    if name not in commands:
        sys.exit(f"error: there is no command {name!r}; {usage}")

    # In a project of the user's own, their copies of model.py and of the stages take effect.
    path = commands[name]
    project_directory = None
    if Path.cwd() != SCRIPTS_DIRECTORY and is_bamboo_model(Path("model.py")):
        is_edited = not filecmp.cmp("model.py", SCRIPTS_DIRECTORY / "model.py", shallow=False)
        if name in STUDIES and is_edited:
            sys.exit(f"error: `{name}` would ignore ./model.py; use `python -m bamboo` in a clone")
        project_directory = Path.cwd()
        if name in STAGES and Path(path.name).is_file():
            path = project_directory / path.name
    run_script(path, project_directory)


if __name__ == "__main__":
    main()
