"""Computes items ahead of their use. The only module that imports Grain."""

from collections.abc import Callable, Generator
from typing import TypeVar

Item = TypeVar("Item")


def prefetch(make: Callable[[int], Item], start: int, stop: int, threads: int) -> Generator[Item, None, None]:
    """Yields make(start), ..., make(stop - 1), computed ahead in threads. It has no state to save."""
    import grain

    if start >= stop:
        return
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    iterator = iter(grain.MapDataset.range(start, stop).map(make).to_iter_dataset(options))
    try:
        yield from iterator
    finally:
        iterator.close()
