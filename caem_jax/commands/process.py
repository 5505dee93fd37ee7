"""Settings of the command-line process: messages, and joining a cluster."""

import contextlib
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from tqdm.contrib.logging import logging_redirect_tqdm

from caem_jax.commands.arguments import Arguments, as_flag
from caem_jax.errors import Diverged, Stopped, Terminated, wordings

_NARRATORS = ("absl", "asyncio")  # Orbax and TFDS narrate every file, and log each error that they raise.


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return {logging.WARNING: "Warning: ", logging.ERROR: "caem: "}.get(record.levelno, "") + super().format(record)


@contextlib.contextmanager
def messages_to_stderr(verbose: bool = False) -> Iterator[None]:
    own = logging.getLogger("caem_jax")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    loggers = [own, *map(logging.getLogger, _NARRATORS)]
    before = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO if verbose or logger is own else logging.CRITICAL)
        logger.propagate = False
    wordings.append(as_flag)
    try:
        # On a terminal, a message must not tear a progress bar.
        with logging_redirect_tqdm(loggers if sys.stderr.isatty() else []), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: own.warning("%s", message)
            yield
    finally:
        wordings.pop()
        for logger, (level, propagate) in zip(loggers, before, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate


@contextlib.contextmanager
def signals_unwind() -> Iterator[None]:
    """Ctrl-C raises `KeyboardInterrupt` and SIGTERM `Terminated`, wherever they land.

    Half-written files are then removed, and a scheduler gets the status that asks for another go.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    raised: list[BaseException] = []

    def stop(number: int, _: object) -> None:
        raised.append(KeyboardInterrupt() if number == signal.SIGINT else Terminated())
        raise raised[-1]

    def send_again(lost: Any) -> None:
        """Python drops what is raised inside the garbage collector, where XLA spends much of its import."""
        if lost.exc_value not in raised:
            return usual_hook(lost)
        number = signal.SIGINT if isinstance(lost.exc_value, KeyboardInterrupt) else signal.SIGTERM
        threading.Timer(0.01, os.kill, [os.getpid(), number]).start()

    usual_hook = sys.unraisablehook
    sys.unraisablehook = send_again
    previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    if previous[signal.SIGINT] == signal.SIG_IGN:  # A shell's background jobs ignore Ctrl-C.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    except Exception:
        if raised:  # An extension module turns an interrupted import into an error of its own.
            raise raised[0] from None
        raise
    finally:
        sys.unraisablehook = usual_hook
        signal.signal(signal.SIGINT, previous[signal.SIGINT])
        if not _is_in_a_cluster():  # There JAX has taken the signal over.
            signal.signal(signal.SIGTERM, previous[signal.SIGTERM])


def _is_in_a_cluster() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _keep_stdout_for_results() -> None:
    """Gloo announces its peers on standard output, which would break --json."""
    sys.stdout = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)


def start_jax(args: Arguments | None = None, trains: bool = False) -> bool:
    """Configures JAX and joins the cluster that `args` name. Returns whether this process prints."""
    from caem_jax import devices

    if not trains:
        # JAX would take three quarters of a GPU's memory at once, which pays only in training.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    devices.configure_jax()
    if args and (args.flags.distributed or args.flags.coordinator):
        _keep_stdout_for_results()
        devices.join_cluster(args.flags.coordinator, args.flags.num_processes, args.flags.process_id)
    if not devices.is_first_process():
        logging.getLogger("caem_jax").setLevel(logging.ERROR)
    return devices.is_first_process()


def must_leave_at_once(status: int) -> bool:
    """A process that fails alone must not wait at JAX's exit barrier for others that wait for it."""
    together = status in (0, Stopped.exit_status, Diverged.exit_status)
    return not together and _is_in_a_cluster()
