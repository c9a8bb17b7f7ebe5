"""Launching a study: running the scripts as a user would, and showing each command."""

import os
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from threading import Lock
from typing import Any

import torch

from bamboo import UserError
from bamboo.files import SCRIPTS_DIRECTORY, make_output_directory
from bamboo.studies.arms import Trial
from bamboo.studies.finished import Notes, recall, remember
from bamboo.studies.plan import Plan
from bamboo.terminal import escape_control_characters, print_lines, warn_once
from bamboo.train.distributed import WORLD_SIZE
from bamboo.train.flags import format_flag
from bamboo.train.runtime import select_device

Command = list[str]  # the words after `python`
PASSED_ON = ("data", "recipe", "size", "steps", "epochs", "device", "resume")
OURS_TO_SET = (*PASSED_ON, "depth", "width", "block", "seed", "out")


def launch(
    cfg: Plan, trials: list[Trial], alone: bool = False, tolerated: str = "", quiet: bool = False
) -> None:
    """Run every unfinished arm, each as soon as those that it needs are done.

    Small models gain little from a second thread, so unless `alone`, a CPU trains two at once.
    If `quiet`, each run gets one line when it is done, in place of all that it prints.
    """
    if cfg.out:
        make_output_directory(Path(cfg.out))
    shares = select_device(cfg.device).type == "cpu" and cfg.torchrun is None and not alone
    threads = torch.get_num_threads() // 2 if shares else 0
    waiting = [(trial, name) for trial in trials for name in trial.arms if name not in trial.runs]
    waiting.sort(key=lambda run: not run[0].is_needed(run[1]))  # first those that others need
    running: dict[Future[list[Path]], tuple[Trial, str]] = {}
    total, lanes = len(waiting), 2 if threads else 1
    with Commands(lanes, tolerated, quiet) as commands:
        while True:
            ready = [(trial, name) for trial, name in waiting if trial.is_ready(name)]
            for trial, name in ready[: lanes - len(running)]:
                waiting.remove((trial, name))
                trial.commands[name] = words = command_of(cfg, trial, name, threads)
                running[commands.submit(f"{trial.folder}/{name}", words)] = trial, name
            if not running:
                return
            for job in wait(running, return_when=FIRST_COMPLETED).done:
                trial, name = running.pop(job)
                trial.runs |= {name: job.result()[0]} if job.result() else {}
                if quiet:
                    done = f"{total - len(waiting) - len(running)} of {total}"
                    print_lines(f"{done:>10}  {f'{trial.folder}/{name}':<28} {trial.outcome(name)}")


def command_of(cfg: Plan, trial: Trial, name: str, threads: int = 0) -> Command:
    """The arm's own flags come last, so that they win."""
    try:
        more, torchrun = words_in(cfg.flags or ""), words_in(cfg.torchrun or "")
    except ValueError as error:
        raise UserError(f"cannot parse --flags or --torchrun: {error}") from error
    if clashes := sorted(
        {word.partition("=")[0] for word in more} & {*map(format_flag, OURS_TO_SET)}
    ):
        raise UserError(f"--flags cannot include {clashes[0]}, which the study sets; see --help")
    arm = trial.arms[name]
    own = trial.flags | (arm.flags(trial) if callable(arm.flags) else arm.flags)
    own |= {"init": trial.runs[arm.init]} if arm.init else {}
    shared = {name: getattr(cfg, name) for name in PASSED_ON if name not in own}
    shared |= {"resume": cfg.resume or None, "threads": threads or None}
    shared |= {"out": cfg.out and Path(cfg.out, trial.folder, name)}
    shared |= {"epochs": None} if "steps" in own else {}
    if arm.init:  # trained weights are not initialized again
        more = [word for word in more if not word.endswith("-shrink-branches")]
    launcher = [] if cfg.torchrun is None else ["-m", "torch.distributed.run", *torchrun]
    return [*launcher, *command(arm.script, **shared), *more, *as_words(own)]


def words_in(text: str) -> list[str]:
    """On Windows a backslash is part of a path."""
    return shlex.split(text.replace("\\", "\\\\") if sys.platform == "win32" else text)


def command(script: str, *positional: object, **flags: Any) -> Command:
    path = SCRIPTS_DIRECTORY / script
    words = [script if Path.cwd() == SCRIPTS_DIRECTORY else str(path), *map(str, positional)]
    if script.startswith("examples/"):  # as a module, so that it finds the files above it
        words[:1] = ["-m", f"examples.{path.stem}"]
    return words + as_words(flags)


def as_words(flags: dict[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(format_flag(name if value else f"no_{name}"))
        elif value is not None:
            words += [format_flag(name), *map(str, value if isinstance(value, list) else [value])]
    return words


def analyze(
    figure: str,
    arms: list[tuple[Trial, str]],
    out: Path,
    suffix: str = "",
    quiet: bool = False,
    **flags: Any,
) -> list[Path]:
    """Draw a figure of these arms, and give each trial its curves. A block may lack Figure 2."""
    flags = {"labels": [trial.arms[name].title for trial, name in arms]} | flags
    words = command("analyze.py", figure, *(t.runs[name] for t, name in arms), **flags, out=out)
    with Commands(1, "Figure 2 needs W_", quiet) as commands:
        written = commands.submit(figure, words).result()
    for table in (path for path in written if path.suffix == ".csv"):
        for trial in {trial for trial, _ in arms}:
            trial.read_curves(table, suffix)
    return written


class Commands:
    """Runs up to `lanes` at once. One that fails stops them all, unless it printed `tolerated`.

    If `quiet`, it shows only warnings, and the output of a command that fails.
    """

    def __init__(self, lanes: int, tolerated: str, quiet: bool) -> None:
        if WORLD_SIZE > 1:
            raise UserError('a study runs without torchrun; give --torchrun "--nproc-per-node N"')
        self.pool, self.tolerated, self.quiet = ThreadPoolExecutor(lanes), tolerated, quiet
        self.processes: list[subprocess.Popen[str]] = []
        self.may_start, self.ended, self.notes = Lock(), False, Notes()

    def __enter__(self) -> Commands:
        self.usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
        return self

    def __exit__(self, *_: object) -> None:
        """After a failure or Ctrl-C, those still running save and stop."""
        signal.signal(signal.SIGTERM, self.usual)
        with self.may_start:
            self.ended = True
        # On Windows that would be a kill, and Ctrl-C has reached them anyway.
        for process in self.processes if sys.platform != "win32" else []:
            process.terminate()
        self.pool.shutdown(cancel_futures=True)

    def submit(self, name: str, words: Command) -> Future[list[Path]]:
        """It comes to the run's folder or the figure's files, or to nothing if it was tolerated."""
        return self.pool.submit(self.run, name, words, self.notes.note_for(words))

    def run(self, name: str, words: Command, note: Path) -> list[Path]:
        lines: list[str] = []

        def tell(line: str) -> None:
            lines.append(line)
            if not self.quiet:
                print(line, end="", flush=True)

        if written := recall(note):
            tell(
                escape_control_characters(f"{name} is finished: {', '.join(map(str, written))}")
                + "\n"
            )
            return written
        with self.may_start:
            if self.ended:
                return []
            self.processes.append(process := start(words))
        with process:
            tell(f"\n$ python {escape_control_characters(shlex.join(words))}\n")
            for line in process.stdout or ():
                tell(f"{name} | {line}")
                if self.quiet and line.startswith("warning:"):
                    warn_once(line.strip())
                if found := re.match("wrote (.*)", line):
                    written.append(Path(found[1]))
                if found := re.match(r"(\[\w+\]:)?results in (.*)", line):  # after --tee's prefix
                    written = [Path(found[2])]
        if not process.returncode:
            remember(note, written)
            return written
        if self.ended or (self.tolerated and self.tolerated in "".join(lines)):
            return []
        if self.quiet:
            print("".join(lines), end="")
        raise UserError(f"stopped at {name}; finished runs will not be trained again")


def start(words: Command) -> subprocess.Popen[str]:
    environment = os.environ.copy()
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(SCRIPTS_DIRECTORY), os.getenv("PYTHONPATH")])
    )
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(
        [sys.executable, *words], env=environment, encoding="utf-8", errors="replace", **pipes
    )
