"""Settings of the command-line process: messages, and joining a cluster."""

import contextlib
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator

from tqdm.contrib.logging import logging_redirect_tqdm

from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.errors import Diverged, Stopped, Terminated
from caem_jax.errors import hide_late_callbacks as hide_late_callbacks

_NARRATORS = ("absl", "asyncio")  # Orbax and TFDS narrate every file, and log each error that they raise.


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return {logging.WARNING: "Warning: ", logging.ERROR: "caem: "}.get(record.levelno, "") + super().format(record)


@contextlib.contextmanager
def messages_to_stderr(verbose: bool = False) -> Iterator[None]:
    own, handler = logging.getLogger("caem_jax"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    loggers = [own, *map(logging.getLogger, _NARRATORS)]
    before = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO if verbose or logger is own else logging.CRITICAL)
        logger.propagate = False
    try:
        # On a terminal, a message must not tear a progress bar.
        with logging_redirect_tqdm(loggers if sys.stderr.isatty() else []), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: own.warning("%s", message)
            yield
    finally:
        for logger, (level, propagate) in zip(loggers, before, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate


@contextlib.contextmanager
def sigterm_unwinds() -> Iterator[None]:
    """So that half-written files are removed, and a scheduler gets the status that asks for another go."""

    def terminate(*_: object) -> None:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        if not _is_in_a_cluster():  # There JAX has taken the signal over.
            signal.signal(signal.SIGTERM, previous)


def _is_in_a_cluster() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def define_cluster(parser: Parser) -> None:
    parser.switch("distributed", "Join the other processes of this Slurm job or TPU pod.")
    parser.text("coordinator", "HOST:PORT of process 0, to join a cluster by hand.")
    parser.integer("num_processes", "With --coordinator: how many processes there are.")
    parser.integer("process_id", "With --coordinator: which of them this is, from 0.", least=0)


def _keep_stdout_for_results() -> None:
    """Gloo announces its peers on standard output, which would break --json."""
    sys.stdout = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)


def start_jax(args: Arguments | None = None) -> bool:
    """Configures JAX and joins the cluster that `args` name. Returns whether this process prints."""
    from caem_jax import devices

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
