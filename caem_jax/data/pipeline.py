"""Training batches, each a pure function of the seed and the step, and the Grain pipeline over them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int

from caem_jax.batch import Batch, Labels, Video
from caem_jax.data import pooling, positions, tca
from caem_jax.data.annotations import Query
from caem_jax.data.videos import VideoStore
from caem_jax.data.vocabulary import Sentences, padded_length

BATCHES_PER_GROUP = 32
Item = TypeVar("Item")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchSettings:
    seed: int
    batch_size: int
    branches: int
    word_classes: int
    tca_probability: float
    tca_rule: str
    mask_probability: float
    rarity: float = 0.0


class _Draws(NamedTuple):
    chance: Float[np.ndarray, " b"]
    amount: Float[np.ndarray, " b"]
    other: Float[np.ndarray, " b"]
    window: Float[np.ndarray, " b"]
    words: Float[np.ndarray, "b l"]


@functools.partial(jax.jit, static_argnums=2)
def _uniform(seed: jax.Array, step: int, shape: tuple[int, int]) -> Float[jax.Array, "b n"]:
    return jax.random.uniform(jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), 2), step), shape)


def mask_slots(words: Any) -> Any:
    """The most words that a query of this length has masked. The word head runs on these slots only."""
    return (3 * words + 9) // 10 + 1


def masked_places(
    draws: Float[np.ndarray, "b l"], lengths: Int[np.ndarray, " b"], chance: float
) -> Int[np.ndarray, "b k"]:
    """Masks each word with `chance`: at least one, never all. -1 pads."""
    draws = np.where(np.arange(draws.shape[1]) < lengths[:, None], draws, np.inf)
    count = np.minimum(
        np.maximum((draws < chance).sum(axis=1), chance > 0), np.minimum(lengths - 1, mask_slots(lengths))
    )
    lowest = np.argsort(draws, axis=1)[:, : mask_slots(draws.shape[1])]
    return np.where(np.arange(lowest.shape[1]) < count[:, None], lowest, -1).astype(np.int32)


class TrainBatches:
    """Every host computes the same order and draws, and then loads only its own rows."""

    def __init__(
        self, queries: Sequence[Query], sentences: Sentences, store: VideoStore, settings: BatchSettings
    ) -> None:
        self.queries, self.sentences, self.store, self.settings = queries, sentences, store, settings
        self.steps_per_epoch = max(len(queries) // settings.batch_size, 1)
        _, self._video_id, self._per_video = np.unique(
            [query.video for query in queries], return_inverse=True, return_counts=True
        )
        self._by_video = np.argsort(self._video_id, kind="stable")
        self._video_start = np.cumsum(self._per_video) - self._per_video
        events: dict[tuple[str, tca.Moment], int] = {}
        self._event_id = [[events.setdefault((q.video, window), len(events)) for window in q.windows] for q in queries]
        moments = positions.fractions(queries)
        self._density = positions.position_density(moments)
        self._mean_weight = np.mean(positions.rarity(moments, self._density) ** settings.rarity)
        self._seed = jax.device_put(np.uint32(settings.seed), jax.local_devices(backend="cpu")[0])
        self._longest = int(sentences.lengths.max())
        self.epoch_order = functools.lru_cache(maxsize=2)(self._epoch_order)

    def _epoch_order(self, epoch: int) -> Int[np.ndarray, "steps b"]:
        """Shuffled batches of queries of like length, so that few are padded far."""
        random, size = np.random.default_rng([self.settings.seed, epoch]), self.settings.batch_size
        rows = np.resize(random.permutation(len(self.queries)), self.steps_per_epoch * size)
        group = np.arange(len(rows)) // (size * BATCHES_PER_GROUP)
        rows = rows[np.lexsort((padded_length(self.sentences.lengths[rows], self._longest), group))]
        return random.permutation(rows.reshape(-1, size))

    def _moment(self, row: int, window: int = 0) -> tca.Moment:
        query = self.queries[row]
        return query.windows[window][0] / query.duration, query.windows[window][1] / query.duration

    def _other_video_row(self, row: int, draw: float) -> int | None:
        """A training query drawn evenly from those of the other videos."""
        video = self._video_id[row]
        if (others := len(self.queries) - self._per_video[video]) == 0:
            return None
        place = int(draw * others)
        return self._by_video[place + self._per_video[video] * (place >= self._video_start[video])]

    def edited(
        self, row: int, moment: tca.Moment, amount: float, other_draw: float
    ) -> tuple[Float[np.ndarray, "t d"], int, tca.Moment] | None:
        """The tokens, their count and the label of a query's counterfactual, if the rule gives one."""
        other = self._other_video_row(row, other_draw)
        edit = tca.counterfactual(
            self.settings.tca_rule, moment, amount, None if other is None else self._moment(other)
        )
        if edit is None:
            return None
        borrowed = self.store.sums(self.queries[other].video) if other is not None and edit.pieces[0].borrowed else None
        own = self.store.sums(self.queries[row].video)
        return *pooling.pool(own, self.store.sampling, edit.pieces, edit.stretch, borrowed), edit.moment

    def batch(self, step: int, share: slice = slice(None)) -> Batch:
        """The rows `share` of the global batch of `step`."""
        settings = self.settings
        everyone = self.epoch_order(step // self.steps_per_epoch)[step % self.steps_per_epoch]
        size = int(padded_length(self.sentences.lengths[everyone].max(), self._longest))
        uniform = np.asarray(_uniform(self._seed, step, (len(everyone), 4 + self._longest)), np.float64)[share]
        rows, draws = everyone[share], _Draws(*uniform[:, :4].T, uniform[:, 4 : 4 + size])  # type: ignore[call-arg]

        views = (settings.branches, len(rows))
        tokens = np.empty((*views, self.store.sampling.tokens, self.store.width), np.float32)
        length, moments = np.empty(views, np.int32), np.empty((*views, 2), np.float32)
        event_id = np.empty(len(rows), np.int32)
        for slot, row in enumerate(rows.tolist()):
            window = math.floor(draws.window[slot] * len(self._event_id[row]))
            moment, event_id[slot] = self._moment(row, window), self._event_id[row][window]
            factual, edited = (*self.store.tokens(self.queries[row].video), moment), None
            if draws.chance[slot] < settings.tca_probability:
                edited = self.edited(row, moment, draws.amount[slot], draws.other[slot])
            # A single branch trains on TCA's output.
            for view, content in enumerate((factual, edited or factual)[-settings.branches :]):
                tokens[view, slot], length[view, slot], moments[view, slot] = content

        text = self.sentences.text(rows, size)
        masked = masked_places(draws.words, self.sentences.lengths[rows], settings.mask_probability)
        classes = np.take_along_axis(self.sentences.word_ids(rows, size), masked, axis=1)
        classes = np.where(masked < 0, -1, np.where(classes < settings.word_classes, classes, 0)).astype(np.int32)
        weight = (positions.rarity(moments, self._density) ** settings.rarity / self._mean_weight).astype(np.float32)
        labels = Labels(moments, weight, self._video_id[rows].astype(np.int32), event_id, classes)
        return Batch(Video(tokens, length), text._replace(masked=masked), labels)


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
