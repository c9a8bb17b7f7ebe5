"""The lifetime of worker processes: they end with their parent, and not before it."""

import multiprocessing
import os
import signal
import threading


def exit_with_parent() -> None:
    """Call this in a worker, which a killed parent would leave running. It ignores Ctrl-C."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_for_parent() -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent, daemon=True).start()


def init_loader_worker(worker_id: int) -> None:
    """The trainer needs its DataLoader workers until it has saved, so only it may stop them."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_for_parent_sigterm() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
            pass
        os._exit(0)

    if hasattr(os, "setpgrp"):  # terminals and torchrun signal a whole process group
        os.setpgrp()
    if hasattr(signal, "sigwaitinfo"):  # job schedulers signal every process
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=wait_for_parent_sigterm, daemon=True).start()
    exit_with_parent()
