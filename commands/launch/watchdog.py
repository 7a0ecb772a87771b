"""Failure propagation: the first rank that fails or stops determines the exit status of all ranks.

Each rank polls the rendezvous store from a thread, because its main thread may be blocked in a collective, where Python
runs no signal handler. Ranks exit together, because launchers kill the remaining ranks after the first exit.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from callbacks.signals import STOP_SIGNALS

# In seconds.
POLL_INTERVAL = 0.25
SIGNAL_DELAY = 2  # before a signal is forwarded; terminals and srun usually deliver it to every rank themselves
INTERRUPT_DELAY = 1  # before the main thread is interrupted, after another rank has failed
INTERRUPT_TIMEOUT = 2  # for a main thread to handle the interrupt; otherwise it is blocked in native code
ERROR_CLEANUP_TIMEOUT = 10
SIGNAL_CLEANUP_TIMEOUT = 60  # includes the upload of W&B's logs
HEARTBEAT_TIMEOUT = 120  # long, because native code can block this thread by holding the GIL

INTERRUPT_SIGNAL = signal.SIGUSR2

# Held while a checkpoint is written. The watchdog neither interrupts nor exits the process meanwhile.
checkpoint_lock = threading.Lock()


class Watchdog(threading.Thread):
    """Terminates this process when another rank fails. Construct it on the main thread.

    Args:
        store: The rendezvous store.
        is_store_host: Whether this process hosts the store.
    """

    def __init__(self, store: dist.Store, is_store_host: bool) -> None:
        super().__init__(name="rank-watchdog", daemon=True)
        self.workers: dict[int, subprocess.Popen[bytes]] = {}  # by rank
        self._store = store.clone()  # a connection is blocked while any thread waits on it
        self._store.set_timeout(timedelta(seconds=HEARTBEAT_TIMEOUT))
        self._is_store_host = is_store_host
        self._index = self._store.add("member_count", 1) - 1
        self._exit_status = 0
        self._result = (0, "")
        self._finished = threading.Event()
        self._interrupted = threading.Event()
        self._is_result_published = False
        self._reaped_ranks: set[int] = set()
        self._received_signals: set[int] = set()
        self._signal_deadlines: dict[int, float] = {}
        self._last_heartbeat = (0, 0)
        self._missed_heartbeats = 0

        # The interpreter writes each signal's number to this socket immediately, even if the main thread is blocked.
        self._signal_reader, self._signal_writer = socket.socketpair()
        self._signal_reader.setblocking(False)
        self._signal_writer.setblocking(False)
        self._previous_wakeup_fd = signal.set_wakeup_fd(self._signal_writer.fileno())
        self._previous_handler = signal.signal(INTERRUPT_SIGNAL, self._handle_interrupt)

    def finish(self, status: int, message: str) -> None:
        """Wait for all ranks. Returns if all succeeded, and otherwise exits the process with their common status.

        Args:
            status: This rank's exit status.
            message: This rank's error. Only the first failure is printed, since it causes the later failures.
        """
        # Disable the stop handlers, so that this rank cannot exit before the others. Signals are still forwarded.
        previous_handlers = {
            signal_number: signal.signal(signal_number, lambda *_: None) for signal_number in STOP_SIGNALS
        }
        self._result = (status, message)
        self._finished.set()
        self.join()
        for signal_number, handler in (previous_handlers | {INTERRUPT_SIGNAL: self._previous_handler}).items():
            signal.signal(signal_number, handler)
        signal.set_wakeup_fd(self._previous_wakeup_fd)
        self._signal_reader.close()
        self._signal_writer.close()

    def run(self) -> None:
        try:
            self._monitor_ranks()
        except dist.DistError:
            if not self._exit_status:
                status, message = self._result
                self._exit_status = status or 1
                _print_error(message or "Error: The connection to rank 0 is lost. It was probably killed.")
            self._stop_main_thread()
            self._exit_process()
        deadline = time.monotonic() + self._get_cleanup_timeout()
        if self._exit_status:
            self._stop_main_thread()
        with suppress(dist.DistError):
            self._publish_result()
            self._wait_for_count("finished_count", deadline)
            self._store.add("disconnected_count", 1)
            if self._is_store_host:
                self._wait_for_count("disconnected_count", deadline)
        if self._exit_status:
            self._exit_process()
        for worker in self.workers.values():
            worker.wait()

    def _monitor_ranks(self) -> None:
        """Poll until a rank has failed or all have finished."""
        while True:
            self._check_workers()
            if self._finished.is_set():
                self._publish_result()
            # A failure is published before its rank counts as finished, so read in the opposite order.
            are_all_finished = self._has_all_members("finished_count")
            if self._store.check(["failure"]):
                self._exit_status = int(self._store.get("failure").split()[0])
                return
            if are_all_finished:
                return
            self._forward_signals()
            self._check_heartbeat()
            time.sleep(POLL_INTERVAL)

    def _publish_failure(self, status: int, message: str) -> None:
        failure_record = f"{status} {self._index}"
        if (
            not self._store.check(["failure"])
            and self._store.compare_set("failure", "", failure_record).decode() == failure_record
        ):
            _print_error(message)

    def _publish_result(self) -> None:
        if self._is_result_published:
            return
        status, message = self._result
        self._publish_signals()
        if not status and self._received_signals:
            # A command that handles a stop signal and returns 0 may leave other ranks blocked in a collective.
            status = 128 + min(self._received_signals)
        if status:
            self._publish_failure(status, message)
        self._store.add("finished_count", 1)
        self._is_result_published = True

    def _check_workers(self) -> None:
        """Publish a failure for each worker that was killed or failed at startup, and so could not publish it."""
        for rank, worker in list(self.workers.items()):
            return_code = worker.poll()
            if not return_code or rank in self._reaped_ranks:
                continue
            self._reaped_ranks.add(rank)
            if return_code > 0:
                status = return_code
                cause = f"exited with status {return_code}"
            else:
                status = 128 - return_code
                cause = f"was killed by {signal.Signals(-return_code).name}"
            self._report_lost_member(status, f"Error: Rank {rank} {cause}.")

    def _check_heartbeat(self) -> None:
        """Check the heartbeat of the next member in a ring.

        The timeout is counted in polls, not wall-clock time, so that suspending the whole job does not trigger it.
        """
        self._store.add(f"heartbeat/{self._index}", 1)
        neighbor_index = (self._index + 1) % self._store.add("member_count", 0)
        heartbeat = (neighbor_index, self._store.add(f"heartbeat/{neighbor_index}", 0))
        self._missed_heartbeats = self._missed_heartbeats + 1 if heartbeat == self._last_heartbeat else 0
        self._last_heartbeat = heartbeat
        if self._missed_heartbeats * POLL_INTERVAL > HEARTBEAT_TIMEOUT:
            message = f"Error: A rank has not responded for {HEARTBEAT_TIMEOUT} s. It was killed, or its node is down."
            self._report_lost_member(1, message)

    def _report_lost_member(self, status: int, message: str) -> None:
        self._publish_failure(status, message)
        self._store.add("finished_count", 1)
        self._store.add("disconnected_count", 1)

    def _publish_signals(self) -> None:
        with suppress(BlockingIOError):
            for signal_number in set(self._signal_reader.recv(256)).intersection(STOP_SIGNALS):
                self._received_signals.add(signal_number)
                self._store.set("signal", str(signal_number))

    def _forward_signals(self) -> None:
        """Forward a stop signal to all ranks, since a rank blocked in a collective cannot run its handler."""
        self._publish_signals()
        if self._received_signals or not self._store.check(["signal"]):
            return
        signal_number = int(self._store.get("signal"))
        if time.monotonic() > self._signal_deadlines.setdefault(signal_number, time.monotonic() + SIGNAL_DELAY):
            self._received_signals.add(signal_number)
            _signal_main_thread(signal_number)

    def _stop_main_thread(self) -> None:
        """Let the main thread run its `finally` blocks, unless it is blocked."""
        if self._finished.wait(INTERRUPT_DELAY):
            return
        with checkpoint_lock:
            _signal_main_thread(INTERRUPT_SIGNAL)
        if self._interrupted.wait(INTERRUPT_TIMEOUT):
            self._finished.wait(self._get_cleanup_timeout())

    def _handle_interrupt(self, _signal_number: int, _frame: object) -> None:
        if not self._exit_status:  # not from this watchdog
            return
        self._interrupted.set()
        is_exiting = self._finished.is_set() or isinstance(sys.exception(), SystemExit)
        if not is_exiting:
            raise SystemExit(self._exit_status)

    def _get_cleanup_timeout(self) -> float:
        return SIGNAL_CLEANUP_TIMEOUT if self._exit_status - 128 in STOP_SIGNALS else ERROR_CLEANUP_TIMEOUT

    def _has_all_members(self, counter_key: str) -> bool:
        return self._store.add(counter_key, 0) >= self._store.add("member_count", 0)

    def _wait_for_count(self, counter_key: str, deadline: float) -> None:
        while not self._has_all_members(counter_key) and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL / 5)

    def _exit_process(self) -> NoReturn:
        """Skip the interpreter's shutdown, where a process group with a missing rank can block or abort."""
        with checkpoint_lock:
            deadline = time.monotonic() + INTERRUPT_TIMEOUT
            for worker in list(self.workers.values()):
                with suppress(subprocess.TimeoutExpired):
                    worker.wait(max(0, deadline - time.monotonic()))
                worker.kill()
                worker.wait()
            with suppress(OSError):  # a closed pipe
                sys.stdout.flush()
            os._exit(self._exit_status)


def _signal_main_thread(signal_number: int) -> None:
    """Send `signal_number` to the main thread. Unlike `os.kill`, this always interrupts a sleep or a lock wait."""
    thread_id = threading.main_thread().ident
    assert thread_id is not None
    signal.pthread_kill(thread_id, signal_number)


def _print_error(message: str) -> None:
    if message:
        with suppress(OSError):
            print(message, file=sys.stderr, flush=True)
