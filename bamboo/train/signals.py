"""Deferring Ctrl-C and termination to the end of a step, so that the run can save first."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

from bamboo.train.distributed import RANK, all_reduce_max

STOP_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")  # Windows lacks the last


class StopSignals:
    def __init__(self) -> None:
        self.received: list[int] = []
        self.is_deferring = True  # False once there is nothing left to save

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # only it gets signals
                for number in signal.Signals:
                    is_ignored = signal.getsignal(number) == signal.SIG_IGN  # as under nohup
                    if number.name in STOP_SIGNAL_NAMES and not is_ignored:
                        previous_handler = signal.signal(number, self.handle_signal)
                        stack.callback(signal.signal, number, previous_handler)
            yield

    def handle_signal(self, number: int, frame: object) -> None:
        is_second_interrupt = number == signal.SIGINT and number in self.received
        if is_second_interrupt or not self.is_deferring:
            raise KeyboardInterrupt
        self.received.append(number)
        if RANK == 0:
            with suppress(OSError, RuntimeError):  # the terminal may be closed, or mid-write
                print("\nstopping after this step, to save a checkpoint", file=sys.stderr)

    def poll_all_ranks(self) -> int | None:
        """Return a signal that any rank has received, so that all stop at the same step."""
        first_signal = self.received[0] if self.received else 0
        return all_reduce_max(first_signal) or None


def exit_for_signal(number: int) -> NoReturn:
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)
