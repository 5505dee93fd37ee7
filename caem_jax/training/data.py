"""Assembles what a run reads, and decides whether that lies on the host or on the devices."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from caem_jax import devices, files
from caem_jax.backbones.build import build_model
from caem_jax.batch import Sizes
from caem_jax.config.settings import Settings
from caem_jax.data import footage
from caem_jax.data.batches import TrainBatches
from caem_jax.data.corpus import load_corpus, require_trainable
from caem_jax.data.feeds import DeviceFeed, Feed, HostFeed
from caem_jax.data.pooling import Sums, VideoStore
from caem_jax.data.recipes import RecipeBatches
from caem_jax.data.text import load_sentences, load_text
from caem_jax.data.vocabulary import QueryVectors, Sentences
from caem_jax.errors import DoesNotFit, argument
from caem_jax.evaluation.zero_shot import warn_of_different_spaces
from caem_jax.readers.annotations import Query
from caem_jax.training.step import SeedGroup

logger = logging.getLogger(__name__)

USABLE_SHARE = 0.9  # of a device's memory. The rest is for fragmentation, pooling and validation.
ROWS_PER_LABEL = 4  # drawn from anywhere in its video, as a sample of all footage


def make_batches(
    settings: Settings,
    sizes: Sizes,
    queries: Sequence[Query],
    sentences: Sentences,
    read: Callable[[str], Sums],
    videos: int,
) -> TrainBatches:
    """`read` gives the running sums of each of so many `videos`."""
    sampling = build_model(settings.model, sizes).backbone.sampling
    store = VideoStore(read, sampling, sizes.feature_width, videos, settings.batches.cache_gb)
    return RecipeBatches(queries, sentences, store, settings.batches, sizes)


class TrainingData:
    """A run's corpus and text vectors, and the sizes and batches that follow from them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.corpus = corpus = load_corpus(settings.data)
        require_trainable(corpus)
        self.text: QueryVectors
        self.text_encoder: dict | None
        if settings.model.is_aligned:
            space = (corpus.features, corpus.scan.width)
            self.text, self.text_encoder = load_sentences(settings.text, corpus.usable_queries(), space)
            warn_of_different_spaces(settings, corpus, self.text)
        else:
            self.text, self.text_encoder = load_text(settings.text, corpus.usable_queries())

    @functools.cached_property
    def videos(self) -> dict[str, list[str]]:
        return {split: sorted({query.video for query in queries}) for split, queries in self.corpus.splits.items()}

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        if self.text_encoder:  # Its last bits differ between machines, so its revision stands for its vectors.
            words = self.text_encoder.get("features", self.text_encoder["revision"])
        else:
            words = files.digest_bytes(self.text.vectors.tobytes())
        return self.corpus.fingerprints() | {"word_vectors": words, "splits": files.digest(self.videos)}

    @functools.cached_property
    def _sentences(self) -> Sentences:
        return self.text.sentences(query.sentence for query in self.corpus.splits["train"])

    @functools.cached_property
    def sizes(self) -> Sizes:
        settings = self._settings
        train = self.corpus.splits["train"]
        classes = settings.model.word_classes or len(self._sentences.words)
        sizes = Sizes(self.corpus.scan.width, self.text.width, classes, footage.moment_lengths(train))
        if not settings.batches.excerpts:
            return sizes
        tokens = build_model(settings.model, sizes).backbone.sampling.tokens
        return dataclasses.replace(sizes, footage=footage.measure(train, self.corpus.features.read, tokens))

    def fitted_weights(self) -> dict[str, np.ndarray]:
        """Those that follow from the labels before the first step, by name."""
        backbone = build_model(self._settings.model, self.sizes).backbone
        if not backbone.fitted_weights:
            return {}
        random = np.random.default_rng(0)
        said = []
        moments = []
        others = []
        for query, rows, moment in footage.labelled_rows(self.corpus.splits["train"], self._rows):
            said.append(query.sentence)
            moments.append(rows[moment].mean(axis=0))
            others.append(rows[random.integers(len(rows), size=ROWS_PER_LABEL)])
        sentences = self.text.sentences(said)
        text = sentences.text(np.arange(len(said)), int(sentences.lengths.max()))
        return backbone.fit_weights(text, np.stack(moments), np.concatenate(others))

    def _rows(self, video: str) -> footage.Rows:
        rows = self.corpus.features.read(video)
        return rows - rows.mean(axis=0) if self._settings.data.center else rows

    def batches(self) -> TrainBatches:
        """Prepares the TFDS data set if that is still to do."""
        from caem_jax.data import builders

        read = builders.open_prepared(self.corpus)
        queries = self.corpus.splits["train"]
        return make_batches(self._settings, self.sizes, queries, self._sentences, read, len(self.corpus.scan.rows))


def describe_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def bytes_on_a_device(shapes: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def program_bytes(compiled: Any) -> int:
    """The compiler's figure for one device: arguments, results and scratch space."""
    memory = compiled.memory_analysis()
    resident = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return resident + memory.temp_size_in_bytes


def _model_bytes(group: SeedGroup, feed: Feed) -> float:
    """What training needs on a device beside the data: the step, a copy of the state to save, and the best weights."""
    try:
        step = program_bytes(group.compile_ahead(feed)[0].result())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return math.inf
    beside = bytes_on_a_device((group.trainer.abstract_state, group.abstract[0].params))
    return step - bytes_on_a_device(feed.abstract_store) + beside


def _room(cache_gb: float, group: SeedGroup, feed: DeviceFeed, needed: int) -> tuple[float, str]:
    """The bytes that the data may take on each device, and where that figure comes from."""
    limit = devices.memory_limit()
    if limit is None:
        return cache_gb * 1e9 / jax.local_device_count(), "which data.cache_gb sets on a CPU"
    if needed > USABLE_SHARE * limit:  # No need to compile.
        return USABLE_SHARE * limit, "even without the model"
    return max(USABLE_SHARE * limit - _model_bytes(group, feed), 0), "beside the model"


def _on_any_process(condition: bool) -> bool:
    """Hosts whose memory differs must still decide alike."""
    return condition if jax.process_count() == 1 else bool(multihost_utils.process_allgather(np.array(condition)).any())


def _require_room_for_seeds(group: SeedGroup, feed: Feed) -> None:
    if group.size == 1 or (limit := devices.memory_limit()) is None:
        return
    needed = _model_bytes(group, feed)
    if _on_any_process(needed > limit):
        raise DoesNotFit(
            f"{group.size} seeds together need {'more' if math.isinf(needed) else describe_bytes(needed)} on a device "
            f"that has {describe_bytes(limit)}. Give fewer {argument('seeds')} at a time, in the same "
            f"{argument('workdir')}."
        )


def choose_feed(group: SeedGroup, seeds: Sequence[TrainBatches], rows: Mapping[str, int], val_bytes: int) -> Feed:
    """`rows` gives each video's length, and `val_bytes` what the val split's inputs would add on a device."""
    settings = seeds[0].settings
    asked = settings.placement
    placement = group.trainer.placement
    reason = "batches are built on the host"
    feed: Feed = HostFeed(seeds, placement)
    if asked != "host":
        on_device = DeviceFeed(seeds, placement, np.array([rows[video] for video in seeds[0].videos]))
        needed = bytes_on_a_device(on_device.abstract_store) + val_bytes
        room, source = _room(settings.cache_gb, group, on_device, needed)
        reason = (
            f"the data takes {describe_bytes(needed)} on each device, "
            f"and there is room for {describe_bytes(room)}, {source}"
        )
        if not _on_any_process(needed > room):
            feed = on_device
        elif asked == "device":
            raise DoesNotFit(
                f"data.placement=device does not fit: {reason}. Use {argument('data.placement', 'host')}, which takes "
                "data of any size" + (", or raise data.cache_gb." if devices.memory_limit() is None else ".")
            )
    if feed.name == "host":
        _require_room_for_seeds(group, feed)
    logger.info("data.placement=%s%s: %s.", asked, f" picked {feed.name}" if asked == "auto" else "", reason)
    return feed
