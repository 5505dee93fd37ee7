"""The two placements of the training data: batches from the host, or a store on the device that is sent plans."""

import abc
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from tqdm import tqdm

from caem_jax import devices
from caem_jax.batch import Batch, Sampling
from caem_jax.data.batches import STEPS_PER_PLAN, Examples, TrainBatches
from caem_jax.data.pooling import Cuts, Sums, cut, segments_of
from caem_jax.data.vocabulary import TextTable

UPLOAD_BYTES = 64 << 20


class DevicePlan(NamedTuple):
    """A step's input for data on the device. The arrays of `cuts` have an axis of views after that of examples."""

    examples: Examples
    cuts: Cuts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedPlan:
    """A plan as one array of 32-bit words, since a transfer costs more to start than to finish."""

    words: Any  # int32 [*seeds, b, n]. As in any pytree, a sharding may stand in its place.
    layout: tuple[tuple[tuple[int, ...], str], ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, plan: DevicePlan) -> "PackedPlan":
        arrays, structure = jax.tree.flatten(plan)
        words = np.concatenate([array.reshape(len(array), -1).view(np.int32) for array in arrays], axis=1)
        return cls(words, tuple((array.shape[1:], array.dtype.char) for array in arrays), structure)

    def unpacked(self) -> DevicePlan:
        ends = np.cumsum([math.prod(shape) for shape, _ in self.layout])
        arrays = [
            jax.lax.bitcast_convert_type(words, np.dtype(dtype)).reshape(-1, *shape)
            for words, (shape, dtype) in zip(jnp.split(self.words, ends[:-1], axis=1), self.layout, strict=True)
        ]
        return jax.tree.unflatten(self.structure, arrays)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceStore:
    """The running sums of all training videos end to end, and the text table. Every device holds it whole."""

    sums: Any  # float32 [rows, d]
    first_row: Any  # int32 [videos]
    text: TextTable
    sampling: Sampling = dataclasses.field(metadata={"static": True})

    @jax.named_scope("pooling")
    def pool(self, cuts: Cuts) -> Float[Array, "batch tokens width"]:
        segments = segments_of(cuts, self.sampling)
        rows = jnp.stack([segments.first_row, segments.first_row + 1, segments.last_row, segments.last_row + 1])
        rows += self.first_row[segments.video][None]

        def add(tokens: Array, part: tuple[Array, Array, Array]) -> tuple[Array, None]:
            a, b, c, d = (
                self.sums.at[row].get(mode="promise_in_bounds", wrap_negative_indices=False) for row in part[0]
            )
            # Running sums are large and close. Their differences are exact, where weighted sums of them would cancel.
            first, between, last = part[1][..., None]
            pooled = first * (b - a) + between * (c - b) + last * (d - c)
            shares = (segments.token_bins[..., None] == part[2][:, None, None]).mean(axis=2)
            return tokens + jnp.einsum("bts,bsd->btd", shares, pooled, precision="highest"), None

        # The authors' sampling has eight bins a token. Read at once, their rows would be the step's largest arrays.
        parts = jax.tree.map(
            lambda x: _in_equal_parts(x, segments.token_bins.shape[2]), (rows, segments.weights, segments.bin)
        )
        blank = jnp.zeros((len(cuts.units), self.sampling.tokens, self.sums.shape[1]))
        return jax.lax.scan(add, blank, parts)[0]

    def build(self, packed: PackedPlan) -> Batch:
        examples, cuts = packed.unpacked()
        tokens = jax.vmap(self.pool, in_axes=1)(cuts)
        text = self.text.text(examples.words, examples.word_count, examples.masked)
        return Batch(self.sampling.video(tokens, cuts.length.T, examples.seconds.T), text, examples.labels())


def _in_equal_parts(x: Array, count: int) -> Array:
    """Splits the last axis, padded with zeros, along a new first one."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % count)])
    return jnp.stack(jnp.split(padded, count, axis=-1))


def _in_parts(videos: Iterable[Sums], rows: int) -> Iterator[Float[np.ndarray, "rows width"]]:
    """The videos end to end, cut into parts of `rows` rows and a shorter last one."""
    waiting: list[Sums] = []
    count = 0
    for sums in videos:
        waiting.append(sums)
        count = count + len(sums)
        if count >= rows:
            joined = np.concatenate(waiting)
            count = count % rows
            yield from joined[: len(joined) - count].reshape(-1, rows, joined.shape[1])
            waiting = [joined[len(joined) - count :]]
    if count:
        yield np.concatenate(waiting)


@functools.partial(jax.jit, donate_argnums=0)
def _write(
    sums: Float[Array, "rows width"], part: Float[Array, "part width"], row: Int[Array, ""]
) -> Float[Array, "rows width"]:
    return jax.lax.dynamic_update_slice_in_dim(sums, part, row, axis=0)


def upload_sums(videos: Iterable[Sums], like: jax.ShapeDtypeStruct) -> Float[Array, "rows width"]:
    """Copies the videos over in parts, so that the host never holds them all."""
    sums = jax.jit(lambda: jnp.zeros(like.shape, like.dtype), out_shardings=like.sharding)()
    rows = max(UPLOAD_BYTES // (4 * like.shape[1]), 1)
    for number, part in enumerate(_in_parts(videos, rows)):
        sums = _write(sums, *devices.put((part, np.int32(number * rows)), (like.sharding,) * 2)).block_until_ready()
    return sums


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


def padded_lengths(seeds: Sequence[TrainBatches], steps: range) -> list[int]:
    return np.max([batches.padded_lengths(steps) for batches in seeds], axis=0).tolist()


def lengths_met(seeds: Sequence[TrainBatches], steps: range) -> list[int]:
    """The padded lengths of these steps, from short to long."""
    met: set[int] = set()
    epoch = seeds[0].steps_per_epoch
    for first in range(0, len(steps), epoch):
        met.update(padded_lengths(seeds, steps[first : first + epoch]))
        if len(met) == len(seeds[0].buckets):
            break
    return sorted(met)


class Feed(abc.ABC):
    """Feeds one seed or several. Several get a leading axis, and the longest padding that any of them needs."""

    name: ClassVar[str]
    steps_at_once: ClassVar[int]
    abstract_store: DeviceStore | None = None  # the shapes and shardings of `store`

    def __init__(
        self, seeds: Sequence[TrainBatches], placement: devices.Placement, shardings: Any, threads: int
    ) -> None:
        """`shardings` are those of one seed's input."""
        self._seeds = seeds
        self._placement = placement
        self._shardings = shardings if len(seeds) == 1 else devices.with_leading_axis(shardings)
        self._threads = threads

    @property
    def store(self) -> DeviceStore | None:
        """What stays on the devices."""
        return None

    @abc.abstractmethod
    def _of_seed(
        self, batches: TrainBatches, steps: range, sizes: list[int], share: slice
    ) -> Sequence[Batch | PackedPlan]:
        """One seed's input for each step."""

    def make(self, steps: range, share: slice, size: int | None = None) -> list[Any]:
        """The rows `share` of these steps' inputs, still on the host. `size` overrides the places for words."""
        sizes = [size] * len(steps) if size else padded_lengths(self._seeds, steps)
        first, *others = (self._of_seed(batches, steps, sizes, share) for batches in self._seeds)
        return jax.tree.map(lambda *arrays: np.stack(arrays), first, *others) if others else list(first)

    def send(self, first: int) -> list[Any]:
        """The inputs of `steps_at_once` steps from `first` on, on the devices."""
        made = self.make(range(first, first + self.steps_at_once), self._placement.share)
        return devices.put(made, self._shardings)

    def abstract_input(self, size: int) -> Any:
        """The shapes and shardings of an input with `size` places for words."""
        return devices.with_shardings(self.make(range(1), slice(None), size)[0], self._shardings)

    def steps(self, start: int, stop: int) -> Generator[Any, None, None]:
        firsts = range(start, stop, self.steps_at_once)
        with contextlib.closing(prefetch(lambda n: self.send(firsts[n]), 0, len(firsts), self._threads)) as blocks:
            for first, block in zip(firsts, blocks, strict=True):
                yield from block[: stop - first]


class HostFeed(Feed):
    """Pools on the host and sends whole batches, so the data may be of any size."""

    name = "host"
    steps_at_once = 1

    def __init__(self, seeds: Sequence[TrainBatches], placement: devices.Placement) -> None:
        super().__init__(seeds, placement, placement.batch, seeds[0].settings.threads)

    def _of_seed(self, batches: TrainBatches, steps: range, sizes: list[int], share: slice) -> list[Batch]:
        return [batches.batch(step, share, size) for step, size in zip(steps, sizes, strict=True)]


class DeviceFeed(Feed):
    """Keeps the data on the devices, and sends only plans. `rows` gives the length of each of the batches' videos."""

    name = "device"
    steps_at_once = STEPS_PER_PLAN

    def __init__(
        self, seeds: Sequence[TrainBatches], placement: devices.Placement, rows: Int[np.ndarray, " videos"]
    ) -> None:
        super().__init__(seeds, placement, placement.along(0), threads=1)
        self._rows = rows
        batches = seeds[0]
        first_row = (np.cumsum(rows + 1) - (rows + 1)).astype(np.int32)
        sums = jax.ShapeDtypeStruct((int(np.sum(rows + 1)), batches.store.width), np.float32)
        self._unloaded = DeviceStore(sums, first_row, batches.sentences.table, batches.store.sampling)
        self.abstract_store = devices.with_shardings(self._unloaded, placement.replicated)

    @functools.cached_property
    def store(self) -> DeviceStore:
        batches = self._seeds[0]
        unloaded = self._unloaded
        videos = tqdm(batches.videos, "Copying features", unit="video", delay=2, disable=None, leave=False)
        sums = upload_sums(
            map(batches.store.read, videos), devices.with_shardings(unloaded.sums, self._placement.replicated)
        )
        first_row, text = devices.put((unloaded.first_row, unloaded.text), self._placement.replicated)
        return DeviceStore(sums, first_row, text, unloaded.sampling)

    def _of_seed(self, batches: TrainBatches, steps: range, sizes: list[int], share: slice) -> list[PackedPlan]:
        plan = batches.plan(steps, share, max(sizes))
        videos = plan.views.videos
        shown = plan.views.shown(batches.settings.branches)
        views = [cut(edits, batches.store.sampling, videos, self._rows[videos]) for edits in shown]
        cuts = Cuts(*(np.stack(field, axis=1) for field in zip(*views, strict=True)))
        packed = {size: PackedPlan.of(DevicePlan(plan.examples.shortened(size), cuts)) for size in set(sizes)}
        by_step = {size: each.words.reshape(len(steps), -1, each.words.shape[1]) for size, each in packed.items()}
        return [dataclasses.replace(packed[size], words=by_step[size][number]) for number, size in enumerate(sizes)]
