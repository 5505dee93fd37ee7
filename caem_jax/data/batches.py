"""Plans training batches, each a pure function of the seed and the step, and builds them on the host."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Integer

from caem_jax.batch import Batch, Labels, Sizes, Video
from caem_jax.data import excerpts, positions
from caem_jax.data.augmentations import RULES, Augmentation, counterfactuals
from caem_jax.data.excerpts import Excerpts
from caem_jax.data.footage import window_sizes
from caem_jax.data.moved_labels import SaliencyLabels, moved_moments
from caem_jax.data.pooling import VideoStore
from caem_jax.data.vocabulary import Sentences, length_buckets, padded_length
from caem_jax.keys import Part, key, same_as
from caem_jax.paper import tca
from caem_jax.paper.losses import MASK_PROBABILITY, word_classes
from caem_jax.paper.tca import Edits
from caem_jax.paper.transformer import mask_slots, masked_places
from caem_jax.readers.annotations import Query

Moment = tuple[float, float]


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
    further: Float[Any, "batch views further 2"] | None
    saliency: Float[Any, "batch views parts"] | None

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


class Plan(NamedTuple):
    """The last view of a video is its edit. With two branches, the first is the video as it is, or its excerpt."""

    examples: Examples
    factual: Edits
    edits: Edits
    is_edited: Bool[np.ndarray, " batch"]
    videos: Int[
        np.ndarray, "batch 2"
    ]  # the example's own, and the one that its edit borrows from, or else its own again


BATCHES_PER_GROUP = 32
_FREE: dict[str, Any] = {"on_resume": "any", "at_inference": True}
STEPS_PER_PLAN = 32  # NumPy's cost for each call would outweigh the work of planning one step.
_DRAWS_BEFORE_WORDS = 4  # whether to edit, by how much, which other video, and which window
_DRAWS_OF_EXCERPTS = 8  # its size, its place, the other excerpt's place, the kind of edit, and four for that edit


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


@functools.partial(jax.jit, static_argnums=(2, 3))
def _uniform(
    seed: jax.Array, steps: Integer[jax.Array, " steps"], shape: tuple[int, int], use: int
) -> Float[jax.Array, "steps batch draws"]:
    key = jax.random.fold_in(jax.random.key(seed), use)
    return jax.vmap(lambda step: jax.random.uniform(jax.random.fold_in(key, step), shape))(steps)


class TrainBatches:
    """Every host computes the same order and draws, and then plans and loads only its own rows."""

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
        self._window_sizes = window_sizes(sizes.footage) if sizes.footage.window else [np.inf]
        self._labelled = excerpts.Labelled(queries)
        # A vector in context gives away its neighbours, so whole sentences, which have no words, mask none.
        self._mask_probability = settings.mask_probability if settings.word_weight and sentences.words[1:] else 0.0
        self.steps_per_epoch = max(len(queries) // settings.batch_size, 1)
        names, self._video_id, self._per_video = np.unique(
            np.array([query.video for query in queries], object), return_inverse=True, return_counts=True
        )
        self.videos: list[str] = names.tolist()  # A plan numbers them in this order.
        self._by_video = np.argsort(self._video_id, kind="stable")
        self._video_start = np.cumsum(self._per_video) - self._per_video

        events: dict[tuple[str, Moment], int] = {}
        windows = [(query, window) for query in queries for window in query.windows]
        self._event_id = np.array(
            [events.setdefault((q.video, window), len(events)) for q, window in windows], np.int32
        )
        self._moments = np.array([w for _, w in windows]) / np.array([[query.duration] for query, _ in windows])
        self._seconds = np.array([query.duration for query in queries], float)
        self._window_count = np.array([len(query.windows) for query in queries])
        self._first_window = np.cumsum(self._window_count) - self._window_count
        self._further_count = min(int(self._window_count.max()), settings.moments) - 1
        self._saliency = SaliencyLabels(queries) if any(query.saliency for query in queries) else None

        moments = self._moments[self._first_window]
        self._density = positions.position_density(moments)
        self._mean_weight = np.mean(positions.rarity(moments, self._density) ** settings.rarity)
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
        return TrainBatches(self.queries, self.sentences, self.store, settings, self._sizes)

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

    def _edit(
        self,
        rows: Int[np.ndarray, " batch"],
        moment: tca.Moments,
        wanted: Bool[np.ndarray, " batch"],
        draws: Float[np.ndarray, "batch draws"],
        other_draw: Float[np.ndarray, " batch"],
    ) -> tuple[Edits, Bool[np.ndarray, " batch"], Int[np.ndarray, "batch 2"]]:
        """A plan's edits, which are real ones, and their videos."""
        own = self._video_id[rows]
        other = self._other_query(own, other_draw)
        event = np.where(len(self.videos) > 1, self._moments[self._first_window[other]], np.nan)
        edits, applies = counterfactuals(self._rule, moment, draws, event)
        edits = tca.where(wanted & applies, edits, tca.unedited(moment))
        borrowed = np.where(edits.borrowed.any(axis=1), self._video_id[other], own)
        return edits, wanted & applies, np.stack([own, borrowed], axis=1)

    def _edit_excerpts(
        self,
        rows: Int[np.ndarray, " batch"],
        moment: tca.Moments,
        wanted: Bool[np.ndarray, " batch"],
        draws: Float[np.ndarray, "batch draws"],
        other_draw: Float[np.ndarray, " batch"],
        more: Float[np.ndarray, "batch more"],
    ) -> tuple[Edits, Edits, Bool[np.ndarray, " batch"], Int[np.ndarray, "batch 2"]]:
        """Each example's excerpt, and then as `_edit`, with the counterfactuals of other footage too."""
        settings = self.settings
        size_draw, place, other_place, kind = more[:, :4].T
        duration = self._seconds[rows]
        seconds = moment * duration[:, None]
        own = Excerpts.around(seconds, duration, excerpts.sizes_for(seconds, self._window_sizes, size_draw), place)
        edits, is_edited, videos = self._edit(rows, own.label, wanted, draws, other_draw)
        edits = own.of_video(edits)

        other_rows = self._other_query(videos[:, 0], other_draw)
        other_duration = self._seconds[other_rows]
        other_moment = self._moments[self._first_window[other_rows]] * other_duration[:, None]
        other = Excerpts.around(other_moment, other_duration, own.size, other_place)
        first = more[:, 4] * (duration - own.seconds)
        elsewhere = own._replace(first=first, last=first + own.seconds)

        def lacks(shown: Excerpts, of_rows: Int[np.ndarray, " batch"]) -> Bool[np.ndarray, " batch"]:
            names = [self.queries[row].video for row in of_rows]
            return self._labelled.lacks(names, [self.queries[row].sentence for row in rows], shown)

        # Where two apply, the later one wins.
        is_other_free = lacks(other, other_rows)
        for applies, edit in (
            ((kind > 1 - settings.tca_surround) & is_other_free, excerpts.surrounded(own, other, more[:, 4:])),
            ((kind < settings.tca_absent) & is_other_free, excerpts.without_moment(other, duration, True)),
            (
                (kind < settings.tca_absent / 2) & lacks(elsewhere, rows),
                excerpts.without_moment(elsewhere, duration, False),
            ),
        ):
            edits = tca.where(applies, edit, edits)
            is_edited = is_edited | applies
        videos[:, 1] = np.where(edits.borrowed.any(axis=1), self._video_id[other_rows], videos[:, 0])
        return own.of_video(tca.unedited(own.label)), edits, is_edited, videos

    def _further(
        self, rows: Int[np.ndarray, " batch"], window: Int[np.ndarray, " batch"], views: Sequence[Edits]
    ) -> Float[np.ndarray, "batch views further 2"] | None:
        """Each query's moments but for the drawn `window`, in each view. Of too many, those that follow it count."""
        if not self._further_count:
            return None
        first = self._first_window[rows, None]
        count = self._window_count[rows, None]
        after = np.arange(1, self._further_count + 1)
        others = self._moments[first + (window[:, None] - first + after) % count] * (after < count)[..., None]
        return np.stack([moved_moments(view, others, len(after)) for view in views], axis=1, dtype=np.float32)

    def _levels(
        self, rows: Int[np.ndarray, " batch"], views: Sequence[Edits]
    ) -> Float[np.ndarray, "batch views parts"] | None:
        if self._saliency is None:
            return None
        parts = self.store.sampling.tokens
        return np.stack([self._saliency.moved(view, rows, parts) for view in views], axis=1, dtype=np.float32)

    def _draw(self, steps: Sequence[int], share: slice, count: int, use: int) -> Float[np.ndarray, "rows count"]:
        on_cpu = jax.device_put(np.array(steps, np.uint32), self._cpu)
        drawn = jax.device_get(_uniform(self._seed, on_cpu, (self.settings.batch_size, count), use))
        return drawn[:, share].reshape(-1, count).astype(np.float64)

    def plan(self, steps: Sequence[int], share: slice = slice(None), size: int | None = None) -> Plan:
        """The rows `share` of each step's global batch, one step after another, with `size` places for words."""
        settings = self.settings
        size = size or int(self.padded_lengths(steps).max())
        rows = self._rows(steps)[:, share].ravel()
        drawn = self._draw(steps, share, _DRAWS_BEFORE_WORDS + self._longest, use=2)[:, : _DRAWS_BEFORE_WORDS + size]
        chance, amount, other, which_window = drawn[:, :_DRAWS_BEFORE_WORDS].T
        amount = amount[:, None] if self._rule.draw_count == 1 else self._draw(steps, share, self._rule.draw_count, 3)

        window = self._first_window[rows] + (which_window * self._window_count[rows]).astype(int)
        moment = self._moments[window]
        wanted = chance < settings.tca_probability
        if settings.excerpts or settings.tca_surround or settings.tca_absent:
            more = self._draw(steps, share, _DRAWS_OF_EXCERPTS, use=4)
            factual, edits, is_edited, videos = self._edit_excerpts(rows, moment, wanted, amount, other, more)
        else:
            factual = tca.unedited(moment)
            edits, is_edited, videos = self._edit(rows, moment, wanted, amount, other)
        # A single branch trains on TCA's output.
        views = [factual, edits][-settings.branches :]
        moments = np.stack([view.moment for view in views], axis=1).astype(np.float32)
        weight = (positions.rarity(moments, self._density) ** settings.rarity / self._mean_weight).astype(np.float32)
        weight *= moments[..., 1] > 0

        words = self.sentences.word_ids(rows, size)
        count = self.sentences.lengths[rows]
        masked = masked_places(drawn[:, _DRAWS_BEFORE_WORDS:], count, self._mask_probability)
        classes = word_classes(words, masked, self._sizes.word_classes)
        video_id = videos[:, 0].astype(np.int32)
        stretch = np.stack([view.stretch for view in views], axis=1)
        seconds = (self._seconds[rows, None] * stretch).astype(np.float32)
        further = self._further(rows, window, views)
        levels = self._levels(rows, views)
        event_id = self._event_id[window]
        examples = Examples(
            words, count, masked, classes, moments, weight, video_id, event_id, seconds, further, levels
        )
        return Plan(examples, factual, edits, is_edited, videos)

    def build(self, plan: Plan) -> Batch:
        """Reads and pools what a plan names, on the host."""
        examples = plan.examples
        store = self.store
        views = (self.settings.branches, len(plan.videos))
        video = Video(np.empty((*views, store.sampling.tokens, store.width), np.float32), np.empty(views, np.int32))
        is_excerpt = plan.factual.stretch < 1
        shown = [(plan.factual, is_excerpt), (plan.edits, is_excerpt | plan.is_edited)][-views[0] :]
        for view, (edits, is_changed) in enumerate(shown):
            for slot in np.flatnonzero(~is_changed):
                video.tokens[view, slot], video.length[view, slot] = store.tokens(self.videos[plan.videos[slot, 0]])
            if len(slots := np.flatnonzero(is_changed)):
                names = [[self.videos[number] for number in pair] for pair in plan.videos[slots]]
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

    def _plan_block(self, block: int, *share: int | None) -> Plan:
        return self.plan(range(block * STEPS_PER_PLAN, (block + 1) * STEPS_PER_PLAN), slice(*share), self._longest)
