"""Plans the paper's training batches, each a pure function of the seed and the step, and builds them on the host."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Integer

from caem_jax.batch import Batch, Labels, Sizes, Video
from caem_jax.data.augmentations import RULES, Augmentation, counterfactuals
from caem_jax.data.pooling import VideoStore
from caem_jax.data.positions import every_moment
from caem_jax.data.vocabulary import Sentences, length_buckets, padded_length
from caem_jax.keys import Part, key, same_as
from caem_jax.paper import tca
from caem_jax.paper.losses import MASK_PROBABILITY, word_classes
from caem_jax.paper.tca import Edits
from caem_jax.paper.transformer import mask_slots, masked_places
from caem_jax.readers.annotations import Query


class Examples(NamedTuple):
    """The words and labels of a batch. Every array has the examples first, and v counts the views of a video."""

    words: Int[Any, "batch words"]  # rows of the text table; 0 pads
    word_count: Int[Any, " batch"]
    masked: Int[Any, "batch masked"]
    word_class: Int[Any, "batch masked"]
    moment: Float[Any, "batch views 2"]
    weight: Float[Any, "batch views"]
    video_id: Int[Any, " batch"]
    event_id: Int[Any, " batch"]
    seconds: Float[Any, "batch views"]
    further: Float[Any, "batch views further 2"] | None = None
    saliency: Float[Any, "batch views parts"] | None = None

    def labels(self) -> Labels:
        by_view = (self.moment, self.weight, self.further, self.saliency)
        moment, weight, further, saliency = jax.tree.map(lambda array: array.swapaxes(0, 1), by_view)
        return Labels(moment, weight, self.video_id, self.event_id, self.word_class, further, saliency)

    def shortened(self, size: int) -> "Examples":
        """With less padding: `size` places for words."""
        slots = mask_slots(size)
        return self._replace(
            words=self.words[:, :size], masked=self.masked[:, :slots], word_class=self.word_class[:, :slots]
        )


class Picks(NamedTuple):
    """What chance has picked for each example."""

    rows: Int[np.ndarray, " batch"]  # its query
    window: Int[np.ndarray, " batch"]  # which of the query's moments, by its number among all moments
    moment: tca.Moments
    wants_edit: Bool[np.ndarray, " batch"]
    edit_draws: Float[np.ndarray, "batch draws"]
    other_rows: Int[np.ndarray, " batch"]  # a query of another video, from which an edit may borrow
    word_draws: Float[np.ndarray, "batch words"]
    draw: Callable[..., Float[np.ndarray, "batch count"]]  # `draw(count, use)` gives further numbers for each


class Views(NamedTuple):
    """What the branches see of each video: `factual` is the video as it is, or its excerpt, and `edits` are TCA's."""

    factual: Edits
    edits: Edits
    is_edited: Bool[np.ndarray, " batch"]
    videos: Int[np.ndarray, "batch 2"]  # the example's own, and the one that its edit borrows from, or its own again

    def shown(self, branches: int) -> list[Edits]:
        """A single branch trains on TCA's output."""
        return [self.factual, self.edits][-branches:]


class BatchPlan(NamedTuple):
    examples: Examples
    views: Views


BATCHES_PER_GROUP = 32
_FREE: dict[str, Any] = {"on_resume": "any", "at_inference": True}
STEPS_PER_PLAN = 32  # NumPy's cost for each call would outweigh the work of planning one step.
_DRAWS_BEFORE_WORDS = 4  # whether to edit, by how much, which other video, and which window


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchSettings:
    seed: int = same_as("seed")
    has_two_branches: bool = same_as("caf.enabled")
    batch_size: int = key("train.batch_size", 64, "Examples in a step, over all devices.", least=1, at_inference=True)
    placement: str = key(
        "data.placement",
        "auto",
        "Where the training features live and are pooled into tokens.",
        choices=("auto", "host", "device"),
        **_FREE,
    )
    cache_gb: float = key(
        "data.cache_gb",
        4.0,
        "Each process's memory for cached videos. On a CPU it is also the room for data.placement=device.",
        least=0,
        **_FREE,
    )
    threads: int = key("data.threads", 2, "Threads that build batches on the host.", least=1, **_FREE)
    mask_probability: float = key(
        "loss.mask_probability", MASK_PROBABILITY, "The chance that a word is masked.", least=0, most=1
    )
    word_weight: float = same_as("loss.word")
    rarity: float = key(
        "train.rarity", 0.0, "The power of the weight that rare positions get in the loss.", least=0, most=1
    )
    moments: int = key(
        "train.moments",
        10,
        "The most true moments of one query that an example has. With 1, each step draws one and ignores the others.",
        least=1,
        formerly=1,
    )
    tca_probability: float = key("tca.probability", 0.5, "φ, the chance that an example is edited.", least=0, most=1)
    tca_rule: Part[Augmentation] = key(
        "tca.rule", "paper", "How a counterfactual video is made.", base=Augmentation, built_in=RULES
    )
    tca_surround: float = key(
        "tca.surround",
        0.0,
        "The chance that an example gets another video's footage around its moment, in place of the rule's edit.",
        least=0,
        most=0.5,
        formerly=0.0,
    )
    tca_absent: float = key(
        "tca.absent",
        0.0,
        "The chance that an example gets footage without its moment, from which loss.presence learns.",
        least=0,
        most=0.5,
        formerly=0.0,
    )
    excerpts: bool = key(
        "data.excerpts",
        False,
        "Whether the model parts videos at cuts and sees windows that suit the labels, or sees videos whole.",
        formerly=False,
    )

    @property
    def branches(self) -> int:
        return 2 if self.has_two_branches else 1

    def steps_per_epoch(self, queries: int) -> int:
        return max(queries // self.batch_size, 1)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _uniform(
    seed: jax.Array, steps: Integer[jax.Array, " steps"], shape: tuple[int, int], use: int
) -> Float[jax.Array, "steps batch draws"]:
    key = jax.random.fold_in(jax.random.key(seed), use)
    return jax.vmap(lambda step: jax.random.uniform(jax.random.fold_in(key, step), shape))(steps)


class TrainBatches:
    """The paper's batches. Every host computes the same order and draws, and plans and loads only its own rows."""

    def __init__(
        self,
        queries: Sequence[Query],
        sentences: Sentences,
        store: VideoStore,
        settings: BatchSettings,
        sizes: Sizes,
    ) -> None:
        self.queries = queries
        self.sentences = sentences
        self.store = store
        self.settings = settings
        self._rule = settings.tca_rule.make()
        self._sizes = sizes
        # A vector in context gives away its neighbours, so whole sentences, which have no words, mask none.
        self._mask_probability = settings.mask_probability if settings.word_weight and sentences.words[1:] else 0.0
        self.steps_per_epoch = settings.steps_per_epoch(len(queries))
        names, self._video_id, self._per_video = np.unique(
            np.array([query.video for query in queries], object), return_inverse=True, return_counts=True
        )
        self.videos: list[str] = names.tolist()  # A plan numbers them in this order.
        self._by_video = np.argsort(self._video_id, kind="stable")
        self._video_start = np.cumsum(self._per_video) - self._per_video

        events: dict[tuple[str, tuple[float, float]], int] = {}
        numbers = [events.setdefault((q.video, window), len(events)) for q in queries for window in q.windows]
        self._event_id = np.array(numbers, np.int32)
        self._moments, _ = every_moment(queries)
        self._seconds = np.array([query.duration for query in queries], float)
        self._window_count = np.array([len(query.windows) for query in queries])
        self._first_window = np.cumsum(self._window_count) - self._window_count

        self._cpu = jax.local_devices(backend="cpu")[0]
        self._seed = jax.device_put(np.uint32(settings.seed), self._cpu)
        self._longest = int(sentences.lengths.max())
        self.buckets = length_buckets(self._longest)  # the lengths to which a batch may be padded
        self._padded = padded_length(sentences.lengths, self._longest)
        self.epoch_order = functools.lru_cache(maxsize=2)(self._epoch_order)
        self._plan_of_block = functools.lru_cache(maxsize=2)(self._plan_block)

    def with_seed(self, seed: int) -> "TrainBatches":
        """The same data, as another seed sees it."""
        if seed == self.settings.seed:
            return self
        settings = dataclasses.replace(self.settings, seed=seed)
        return type(self)(self.queries, self.sentences, self.store, settings, self._sizes)

    def _epoch_order(self, epoch: int) -> Int[np.ndarray, "steps batch"]:
        """Shuffled batches of queries of like length, so that few are padded far."""
        random = np.random.default_rng([self.settings.seed, epoch])
        size = self.settings.batch_size
        rows = np.resize(random.permutation(len(self.queries)), self.steps_per_epoch * size)
        group = np.arange(len(rows)) // (size * BATCHES_PER_GROUP)
        rows = rows[np.lexsort((self._padded[rows], group))]
        return random.permutation(rows.reshape(-1, size))

    def _rows(self, steps: Sequence[int]) -> Int[np.ndarray, "steps batch"]:
        return np.stack([self.epoch_order(step // self.steps_per_epoch)[step % self.steps_per_epoch] for step in steps])

    def padded_lengths(self, steps: Sequence[int]) -> Int[np.ndarray, " steps"]:
        """The places for words that each step's global batch needs."""
        return self._padded[self._rows(steps)].max(axis=1)

    def _other_query(
        self, own: Int[np.ndarray, " batch"], draw: Float[np.ndarray, " batch"]
    ) -> Int[np.ndarray, " batch"]:
        """A training query drawn evenly from those of the videos other than `own`, if there are any."""
        place = (draw * (len(self.queries) - self._per_video[own])).astype(int)
        return self._by_video.take(place + self._per_video[own] * (place >= self._video_start[own]), mode="clip")

    def _draw(self, steps: Sequence[int], share: slice, count: int, use: int) -> Float[np.ndarray, "rows count"]:
        on_cpu = jax.device_put(np.array(steps, np.uint32), self._cpu)
        drawn = jax.device_get(_uniform(self._seed, on_cpu, (self.settings.batch_size, count), use))
        return drawn[:, share].reshape(-1, count).astype(np.float64)

    def plan(self, steps: Sequence[int], share: slice = slice(None), size: int | None = None) -> BatchPlan:
        """The rows `share` of each step's global batch, one step after another, with `size` places for words."""
        size = size or int(self.padded_lengths(steps).max())
        picks = self._pick(steps, share)
        views = self._views(picks)
        return BatchPlan(self._examples(picks, views.shown(self.settings.branches), size), views)

    def _pick(self, steps: Sequence[int], share: slice) -> Picks:
        rows = self._rows(steps)[:, share].ravel()
        draw = functools.partial(self._draw, steps, share)
        drawn = draw(_DRAWS_BEFORE_WORDS + self._longest, use=2)
        chance, amount, other, which_window = drawn[:, :_DRAWS_BEFORE_WORDS].T
        window = self._first_window[rows] + (which_window * self._window_count[rows]).astype(int)
        return Picks(
            rows,
            window,
            self._moments[window],
            wants_edit=chance < self.settings.tca_probability,
            edit_draws=amount[:, None] if self._rule.draw_count == 1 else draw(self._rule.draw_count, use=3),
            other_rows=self._other_query(self._video_id[rows], other),
            word_draws=drawn[:, _DRAWS_BEFORE_WORDS:],
            draw=draw,
        )

    def _views(self, picks: Picks) -> Views:
        factual = tca.unedited(picks.moment)
        event = np.where(len(self.videos) > 1, self._moments[self._first_window[picks.other_rows]], np.nan)
        edits, applies = counterfactuals(self._rule, picks.moment, picks.edit_draws, event)
        is_edited = picks.wants_edit & applies
        edits = tca.where(is_edited, edits, factual)
        return Views(factual, edits, is_edited, self._videos_of(picks, edits))

    def _videos_of(self, picks: Picks, edits: Edits) -> Int[np.ndarray, "batch 2"]:
        lenders = np.where(edits.borrowed.any(axis=1), picks.other_rows, picks.rows)
        return self._video_id[np.stack([picks.rows, lenders], axis=1)]

    def _examples(self, picks: Picks, views: Sequence[Edits], size: int) -> Examples:
        rows = picks.rows
        words = self.sentences.word_ids(rows, size)
        count = self.sentences.lengths[rows]
        masked = masked_places(picks.word_draws[:, :size], count, self._mask_probability)
        classes = word_classes(words, masked, self._sizes.word_classes)
        moments = np.stack([view.moment for view in views], axis=1).astype(np.float32)
        weight = (moments[..., 1] > 0).astype(np.float32)  # A view without its moment has the label (0, 0).
        stretch = np.stack([view.stretch for view in views], axis=1)
        seconds = (self._seconds[rows, None] * stretch).astype(np.float32)
        video_id = self._video_id[rows].astype(np.int32)
        return Examples(words, count, masked, classes, moments, weight, video_id, self._event_id[picks.window], seconds)

    def build(self, plan: BatchPlan) -> Batch:
        """Reads and pools what a plan names, on the host."""
        examples, views = plan
        store = self.store
        shape = (self.settings.branches, len(views.videos))
        video = Video(np.empty((*shape, store.sampling.tokens, store.width), np.float32), np.empty(shape, np.int32))
        is_excerpt = views.factual.stretch < 1
        shown = [(views.factual, is_excerpt), (views.edits, is_excerpt | views.is_edited)][-shape[0] :]
        for view, (edits, is_changed) in enumerate(shown):
            for slot in np.flatnonzero(~is_changed):
                video.tokens[view, slot], video.length[view, slot] = store.tokens(self.videos[views.videos[slot, 0]])
            if len(slots := np.flatnonzero(is_changed)):
                names = [[self.videos[number] for number in pair] for pair in views.videos[slots]]
                targets = [video.tokens[view, slot] for slot in slots]
                video.length[view, slots] = store.pool_edits(Edits(*(field[slots] for field in edits)), names, targets)
        text = self.sentences.table.text(examples.words, examples.word_count, examples.masked)
        return Batch(store.sampling.video(*video, examples.seconds.T), text, examples.labels())

    def batch(self, step: int, share: slice = slice(None), size: int | None = None) -> Batch:
        """The rows `share` of the global batch of `step`, built on the host."""
        block, place = divmod(step, STEPS_PER_PLAN)
        plan = self._plan_of_block(block, share.start, share.stop, share.step)
        plan = jax.tree.map(lambda array: array.reshape(STEPS_PER_PLAN, -1, *array.shape[1:])[place], plan)
        return self.build(plan._replace(examples=plan.examples.shortened(size or int(self.padded_lengths([step])[0]))))

    def _plan_block(self, block: int, *share: int | None) -> BatchPlan:
        return self.plan(range(block * STEPS_PER_PLAN, (block + 1) * STEPS_PER_PLAN), slice(*share), self._longest)
