"""Stop signals: Ctrl-C, SIGTERM and Slurm's SIGUSR1. A stopped command exits with status 128 + the signal's number.

Every stage except training saves its progress incrementally, so it exits immediately. Training defers the signal until
it can save a checkpoint. This module imports neither torch nor Lightning.
"""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

type SignalHandler = Callable[[int, FrameType | None], None]


class SignalRecorder:
    """A handler that only records the signal. A second Ctrl-C exits immediately."""

    signal_number = 0

    def __call__(self, signal_number: int, _frame: FrameType | None) -> None:
        if self.signal_number == signal_number == signal.SIGINT:
            raise SystemExit(128 + signal_number)
        self.signal_number = signal_number


@contextmanager
def handle_stop_signals(handler: SignalHandler) -> Iterator[None]:
    """Install `handler` for the stop signals, and restore the previous handlers afterwards."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signal_number: signal.signal(signal_number, handler) for signal_number in STOP_SIGNALS if is_main_thread
    }
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


@contextmanager
def exit_on_stop_signals() -> Iterator[None]:
    """Raise SystemExit(128 + signal_number) on a stop signal, even if a library catches the first exception."""
    received_signals = []

    def raise_exit(signal_number: int, _frame: FrameType | None) -> None:
        received_signals.append(signal_number)
        raise SystemExit(128 + signal_number)

    try:
        with handle_stop_signals(raise_exit):
            yield
    finally:
        if received_signals:
            log.info("Stopped by %s.", signal.Signals(received_signals[0]).name)
            raise SystemExit(128 + received_signals[0])
