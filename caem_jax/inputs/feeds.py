"""The two placements of the training data. Each sends the steps their inputs, made ahead of time in threads."""

import abc
import contextlib
import functools
from collections.abc import Generator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from caem_jax import devices
from caem_jax.batch import Batch
from caem_jax.inputs import tca
from caem_jax.inputs.pipeline import STEPS_PER_PLAN, TrainBatches
from caem_jax.inputs.prefetching import prefetch
from caem_jax.inputs.resident import DeviceStore, Order, Packed, upload_sums
from caem_jax.inputs.segments import Cuts, cut


def batch_shardings(placement: devices.Placement) -> Batch:
    """One sharding stands for all of the video's arrays, so that it fits a timed video too."""
    return placement.batch._replace(video=placement.batch.video.tokens)


class Feed(abc.ABC):
    """Feeds one seed or several. Several get a leading axis, and the longest padding that any of them needs."""

    name: ClassVar[str]
    steps_at_once: ClassVar[int]
    abstract_store: DeviceStore | None = None  # the shapes and shardings of `store`

    def __init__(self, seeds: Sequence[TrainBatches], placement: devices.Placement, threads: int) -> None:
        self._seeds, self._placement, self._threads = seeds, placement, threads

    @property
    @abc.abstractmethod
    def store(self) -> DeviceStore | None:
        """What stays on the devices."""

    @property
    @abc.abstractmethod
    def _shardings(self) -> Any:
        """Where one seed's input goes."""

    @abc.abstractmethod
    def _of_seed(self, batches: TrainBatches, steps: range, sizes: list[int], share: slice) -> Sequence[Batch | Packed]:
        """One seed's input for each step."""

    @functools.cached_property
    def shardings(self) -> Any:
        return self._shardings if len(self._seeds) == 1 else devices.with_leading_axis(self._shardings)

    def make(self, steps: range, share: slice, size: int | None = None) -> list[Any]:
        """The rows `share` of these steps' inputs, still on the host. `size` overrides the places for words."""
        sizes = [size] * len(steps) if size else np.max([s.padded_lengths(steps) for s in self._seeds], axis=0).tolist()
        first, *others = (self._of_seed(batches, steps, sizes, share) for batches in self._seeds)
        return jax.tree.map(lambda *arrays: np.stack(arrays), first, *others) if others else list(first)

    def send(self, first: int) -> list[Any]:
        """The inputs of `steps_at_once` steps from `first` on, on the devices."""
        made = self.make(range(first, first + self.steps_at_once), self._placement.share)
        return devices.put(made, self.shardings)

    def longest_input(self) -> Any:
        """The shapes and shardings of an input with the longest queries."""
        return devices.with_shardings(self.make(range(1), slice(None), self._seeds[0].buckets[-1])[0], self.shardings)

    def steps(self, start: int, stop: int) -> Generator[Any, None, None]:
        firsts = range(start, stop, self.steps_at_once)
        with contextlib.closing(prefetch(lambda n: self.send(firsts[n]), 0, len(firsts), self._threads)) as blocks:
            for first, block in zip(firsts, blocks, strict=True):
                yield from block[: stop - first]


class HostFeed(Feed):
    """Pools on the host and sends whole batches, so the data may be of any size."""

    name = "host"
    steps_at_once = 1

    @property
    def store(self) -> None:
        return None

    @property
    def _shardings(self) -> Batch:
        return batch_shardings(self._placement)

    def _of_seed(self, batches: TrainBatches, steps: range, sizes: list[int], share: slice) -> list[Batch]:
        return [batches.batch(step, share, size) for step, size in zip(steps, sizes, strict=True)]


class DeviceFeed(Feed):
    """Sends only plans. `rows` gives the length of each of the batches' videos."""

    name = "device"
    steps_at_once = STEPS_PER_PLAN

    def __init__(
        self, seeds: Sequence[TrainBatches], placement: devices.Placement, rows: Int[np.ndarray, " videos"]
    ) -> None:
        super().__init__(seeds, placement, threads=1)
        self._rows, batches = rows, seeds[0]
        twice = np.arange(len(rows))[:, None].repeat(2, axis=1)
        self._whole = cut(tca.unedited(np.zeros((len(rows), 2))), batches.store.sampling, twice, rows[twice])
        first_row = (np.cumsum(rows + 1) - (rows + 1)).astype(np.int32)
        sums = jax.ShapeDtypeStruct((int(np.sum(rows + 1)), batches.store.width), np.float32)
        self._unloaded = DeviceStore(sums, first_row, batches.sentences.table, batches.store.sampling)
        self.abstract_store = devices.with_shardings(self._unloaded, placement.replicated)

    @functools.cached_property
    def store(self) -> DeviceStore:
        batches, unloaded = self._seeds[0], self._unloaded
        videos = tqdm(batches.videos, "Copying features", unit="video", delay=2, disable=None, leave=False)
        sums = upload_sums(
            map(batches.store.read, videos), devices.with_shardings(unloaded.sums, self._placement.replicated)
        )
        first_row, text = devices.put((unloaded.first_row, unloaded.text), self._placement.replicated)
        return DeviceStore(sums, first_row, text, unloaded.sampling)

    @property
    def _shardings(self) -> Any:
        return self._placement.along(0)

    def _of_seed(self, batches: TrainBatches, steps: range, sizes: list[int], share: slice) -> list[Packed]:
        plan = batches.plan(steps, share, max(sizes))
        views = [
            Cuts(*(field[plan.videos[:, 0]] for field in self._whole)),
            cut(plan.edits, batches.store.sampling, plan.videos, self._rows[plan.videos]),
        ]
        cuts = Cuts(*(np.stack(field, axis=1) for field in zip(*views[-batches.settings.branches :], strict=True)))
        packed = {size: Packed.of(Order(plan.examples.shortened(size), cuts)) for size in set(sizes)}
        return [
            Packed(packed[size].words.reshape(len(steps), -1, packed[size].words.shape[1])[number], packed[size].layout)
            for number, size in enumerate(sizes)
        ]
