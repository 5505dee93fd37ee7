"""Turns SIGTERM and Ctrl-C into a request to save and stop, at a step that all processes agree on."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[int], bool]]:
    """Yields a function to call with every step's number. A second Ctrl-C ends the run at once."""
    alone, asked = jax.process_count() == 1, threading.Event()

    def handle(number: int, _: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()
        if not alone:
            # jax.distributed owns SIGTERM, and tells the other processes.
            os.kill(os.getpid(), signal.SIGTERM)

    numbers = [signal.SIGINT, signal.SIGTERM] if alone else [signal.SIGINT]
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if on_main_thread}
    try:
        yield (lambda _: asked.is_set()) if alone else multihost_utils.reached_preemption_sync_point
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
