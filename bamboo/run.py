"""What a training loop calls to resume, log, save and finish. It delegates to bamboo/train/."""

import math
from collections.abc import Sequence, Sized
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bamboo import UserError
from bamboo.analysis.loss_curves import draw_loss_curves
from bamboo.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from bamboo.datasets.info import DataInfo
from bamboo.model_checks import check_output_projections
from bamboo.outputs import check_replaceable, record_output
from bamboo.plotting.canvas import list_figure_files
from bamboo.reference_outputs import compute_reference_outputs, outputs_match
from bamboo.run_metadata import describe_model, format_settings, identify_run
from bamboo.train.distributed import RANK, broadcast_object, print_rank0
from bamboo.train.metric_log import MetricLog
from bamboo.train.progress import ProgressReporter
from bamboo.train.run_directory import RunDirectory
from bamboo.train.runtime import Runtime
from bamboo.train.signals import StopSignals, exit_for_signal
from bamboo.train.timers import SaveTimer, ThroughputTimer

WATCH_COUNT = 8  # --watch measures after the first step, and after each eighth of the run


class DivergenceError(UserError):
    """The loss or the weights became NaN or infinite."""


class TrainingData(Protocol):
    @property
    def train(self) -> Sized: ...
    @property
    def info(self) -> DataInfo: ...


class Run:
    """`with Run(...)` resumes from the directory's checkpoint, and makes Ctrl-C save first."""

    def __init__(
        self,
        script: str,  # the script's __file__: its code is part of the run's identity
        cfg: Any,  # the script's Settings
        runtime: Runtime,
        *,
        kind: str,  # what the model is, for the scripts that load it
        model: nn.Module,
        optimizer: Optimizer | None,  # None for a run that only evaluates
        data: TrainingData,
        flops_per_example: int,  # of training on one example
        init: Checkpoint | None = None,  # the model in --init
        extra_state: dict[str, Any] | None = None,  # more objects with a state_dict() to save
        figures: Sequence[str] = (),  # the stems of the figures that the script itself saves
    ) -> None:
        if cfg.resume and not cfg.out:
            raise UserError("--resume needs --out, the directory of the run to resume")
        check_output_projections(model.encoder, cfg)
        self.cfg = cfg
        self.runtime = runtime
        self.model = model
        self.flops_per_example = flops_per_example
        self.parameter_count = sum(parameter.numel() for parameter in model.parameters())
        stateful = {"optimizer": optimizer} | (extra_state or {})
        self.stateful = {name: value for name, value in stateful.items() if value is not None}

        self.metadata = describe_model(cfg, kind, model, data.info, init)
        self.identity = identify_run(script, cfg, self.metadata, data.info, init)
        name = f"{Path(script).stem}-{cfg.depth}x{cfg.width}-{self.identity.get_hash()}"
        self.directory = RunDirectory(Path(cfg.out or f"runs/{name}"))
        self.figure_files = list_figure_files("loss", *figures)
        if cfg.watch:
            self.figure_files += list_figure_files("smoothing", with_csv=True)

        steps_per_epoch = len(data.train) // cfg.batch_size
        # A quarter of the run, but 1 to 10 epochs, and at least 50 steps
        default_interval = max(50, steps_per_epoch, min(10 * steps_per_epoch, cfg.steps // 4))
        self.eval_interval = cfg.eval_every or default_interval
        self.log_interval = min(50, max(1, cfg.steps // 100))

        print_rank0(*format_settings(self.identity.settings))
        print_rank0(f"{self.parameter_count:,} parameters on {runtime}", *data.info.summary)

    @property
    def output_directory(self) -> Path:
        return self.directory.path

    def __enter__(self) -> Run:
        with ExitStack() as stack:
            checkpoint = None
            if RANK == 0:  # the other ranks may be on machines that lack the directory
                stack.enter_context(self.directory.claim(self.figure_files))
                checkpoint = self.find_resumable_checkpoint()
            print_rank0(f"writing to {self.output_directory}")
            self.restore(broadcast_object(checkpoint))

            self.stop_signals = StopSignals()
            self.stop_signals.is_deferring = self.step < self.cfg.steps
            stack.enter_context(self.stop_signals.install_handlers())
            self.progress = ProgressReporter(self.step, self.cfg.steps)
            stack.callback(self.progress.close)
            self.exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.exit_stack.close()

    def find_resumable_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint to resume from, if any. Another run's directory is an error."""
        checkpoint = None
        if self.directory.checkpoint_path.exists():
            checkpoint = load_checkpoint(self.directory.checkpoint_path)
            previous = checkpoint.identity
            if previous is None:
                raise UserError(f"{self.output_directory} holds no run; choose another --out")
        else:
            check_replaceable(self.directory.checkpoint_path)  # it may be a broken link
            previous = self.directory.read_result_identity()
        if previous is not None:
            self.directory.check_same_run(previous, self.identity, allow_edits=self.cfg.resume)
        if checkpoint is not None:  # it is this run's, even if it was copied from a backup
            record_output(self.directory.checkpoint_path)
        return checkpoint

    def restore(self, checkpoint: Checkpoint | None) -> None:
        self.step = 0  # the number of completed steps
        self.writes_results = RANK == 0
        state: dict[str, Any] = {}
        if checkpoint is not None:
            self.step = checkpoint.step or 0
            state = checkpoint.resume_state | {"model": checkpoint.weights}
            for name, stateful in ({"model": self.model} | self.stateful).items():
                try:
                    stateful.load_state_dict(state[name])
                except (KeyError, ValueError, RuntimeError) as error:
                    message = f"the saved {name} does not match the code: {error!r:.300}"
                    raise UserError(message) from error
            print_rank0(f"resuming at step {self.step} of {self.cfg.steps}")
            if self.step == self.cfg.steps and not self.matches_checkpoint(checkpoint):
                self.writes_results = False  # or an edit would overwrite the finished result
        elif self.cfg.resume:
            print_rank0(f"--resume found no checkpoint in {self.output_directory}; starting anew")

        entries = state.get("log", [])
        self.metric_log = MetricLog(self.directory.log_path, entries, state.get("pending", {}))
        self.throughput = ThroughputTimer(self.step, entries[-1]["seconds"] if entries else 0.0)
        self.save_timer = SaveTimer(self.parameter_count)
        if checkpoint is None and self.cfg.steps == 0 and "optimizer" in self.stateful:
            self.save()  # the initial weights

    def matches_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """Return whether the restored model computes what it did when it was saved."""
        actual = compute_reference_outputs(self.model, self.metadata.kind)
        expected = checkpoint.reference_outputs
        return all(outputs_match(actual[part], expected[part]) for part in actual.keys() & expected)

    def log(self, **metrics: float | Tensor) -> None:
        """Record any scalars. A line of log.jsonl has each one's mean since the previous line."""
        for name, value in metrics.items():
            self.metric_log.add(self.step, name, value)

    def should_evaluate(self) -> bool:
        """The last step is excluded, as the script evaluates after its loop."""
        step_number = self.step + 1
        return step_number % self.eval_interval == 0 and step_number < self.cfg.steps

    def should_watch(self) -> bool:
        if not self.cfg.watch or RANK != 0:
            return False
        part = WATCH_COUNT * self.step // self.cfg.steps
        next_part = WATCH_COUNT * (self.step + 1) // self.cfg.steps
        return self.step == 0 or part < next_part

    def end_step(self) -> None:
        """Count the step. Write a line of the log and save a checkpoint when they are due."""
        has_evaluated = self.should_evaluate()
        self.step += 1
        is_last_step = self.step == self.cfg.steps
        save_every = self.cfg.save_every
        is_save_step = is_last_step or (save_every and self.step % save_every == 0)
        if is_save_step or has_evaluated or self.step % self.log_interval == 0:
            self.write_log_entry()

        stop_signal = self.stop_signals.poll_all_ranks()
        is_save_time = not save_every and self.save_timer.is_due()
        if is_save_step or is_save_time or stop_signal:
            self.save()
        self.stop_signals.is_deferring = not is_last_step
        self.progress.update(self.step, self.metric_log)
        if stop_signal:
            self.progress.close()
            print_rank0(f"saved step {self.step}; the same command resumes from there")
            exit_for_signal(stop_signal)

    def write_log_entry(self) -> None:
        failed_step = self.metric_log.find_nonfinite_step("loss")
        if failed_step is not None:
            self.raise_divergence(f"the loss is NaN or infinite at step {failed_step + 1}")
        entry = {"step": self.step} | self.metric_log.pop_means()
        self.check_validation_loss(entry)

        steps_per_second = self.throughput.measure_steps_per_second(self.step)
        examples_per_second = steps_per_second * self.cfg.batch_size
        entry["seconds"] = round(self.throughput.total_seconds, 3)
        entry["examples_per_second"] = examples_per_second
        peak_flops = self.runtime.get_peak_flops()
        if peak_flops:
            entry["mfu"] = examples_per_second * self.flops_per_example / peak_flops
        if torch.cuda.is_initialized():
            entry["gpu_gib"] = torch.cuda.max_memory_allocated() / 2**30
        self.metric_log.append_entry(entry)

    def save(self) -> None:
        with self.save_timer.time_save():
            weights = self.model.state_dict()
            is_finite = torch.stack([tensor.isfinite().all() for tensor in weights.values()])
            if not is_finite.all():
                self.raise_divergence(f"the weights are NaN or infinite after step {self.step}")
            if RANK != 0:
                return
            state = {name: stateful.state_dict() for name, stateful in self.stateful.items()}
            state["log"] = self.metric_log.entries
            state["pending"] = self.metric_log.read_pending()
            checkpoint = replace(
                self.metadata,
                weights=weights,
                reference_outputs=compute_reference_outputs(self.model, self.metadata.kind),
                identity=self.identity,
                step=self.step,
                resume_state=state,
            )
            save_checkpoint(checkpoint, self.directory.checkpoint_path)

    def finish(self, metrics: dict[str, float]) -> Path:
        """Write the final validation `metrics` and the loss curves. Return the directory."""
        self.progress.close()
        if RANK != 0:  # its machine may lack the directory
            return self.output_directory
        if not self.writes_results:
            print_rank0("this run finished before the model was edited, so its results are kept")
            print_rank0(f"results in {self.output_directory}")
            return self.output_directory
        self.check_validation_loss(metrics)
        result = {name: round(value, 8) for name, value in metrics.items()}
        result["parameters"] = self.parameter_count
        result["flops_per_example"] = self.flops_per_example
        result["train_flops"] = self.flops_per_example * self.cfg.batch_size * self.cfg.steps
        result["train_seconds"] = round(self.throughput.total_seconds, 3)
        final_entry = {"step": self.step, **metrics}
        entries = [*self.metric_log.entries, final_entry]
        draw_loss_curves(entries, self.output_directory / "loss")
        self.directory.write_result(result, self.identity)
        print_rank0("  ".join(f"{name} {value:.6g}" for name, value in metrics.items()))
        print_rank0("wrote " + ", ".join(self.directory.list_file_names()))
        print_rank0(f"results in {self.output_directory}")
        return self.output_directory

    def check_validation_loss(self, metrics: dict[str, float]) -> None:
        if not math.isfinite(metrics.get("val_loss", 0)):
            self.raise_divergence(f"the validation loss is NaN or infinite after step {self.step}")

    def raise_divergence(self, cause: str) -> NoReturn:
        if RANK != 0:
            raise SystemExit(1)
        path = self.directory.checkpoint_path
        status = f"The last good checkpoint is {path}" if path.exists() else "Nothing was saved"
        raise DivergenceError(f"{cause}. {status}. Try a lower --lr or a longer --warmup.")
