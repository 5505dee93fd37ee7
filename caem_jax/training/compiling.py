"""Compiles programs side by side, so that the devices do not wait for the compiler in the middle of a run."""

import contextlib
import functools
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from caem_jax.devices import release_free_memory
from caem_jax.errors import Terminated
from caem_jax.files import usable_cores

BYTES_PER_COMPILER = 4e9


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return ThreadPoolExecutor(max(min(usable_cores(), int(memory / BYTES_PER_COMPILER)), 1), "compiler")


def compile_soon(lowered: Any) -> Future:
    """XLA holds no lock of Python's, so the caller can meanwhile trace the next program or load data."""

    def compiled() -> Any:
        program = lowered.compile()
        release_free_memory()
        return program

    return _compilers().submit(compiled)


@contextlib.contextmanager
def compiling_cancelled_on_interrupt() -> Iterator[None]:
    """After Ctrl-C, the process would otherwise end only once every waiting program had been compiled."""
    try:
        yield
    except (KeyboardInterrupt, Terminated):
        _compilers().shutdown(wait=False, cancel_futures=True)
        _compilers.cache_clear()
        raise
