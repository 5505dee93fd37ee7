"""Made-up inputs of a benchmark's usual sizes, through the real host pipeline."""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

from caem_jax.data.sources import benchmark_of
from caem_jax.data.sums import running_sums
from caem_jax.data.vocabulary import Sentences, Vocabulary
from caem_jax.data.words import TextSettings
from caem_jax.devices import Placement
from caem_jax.evaluation.zero_shot import is_aligned
from caem_jax.inputs.assembly import InputSettings, batch_settings, video_store
from caem_jax.inputs.pipeline import TrainBatches
from caem_jax.models.build import ModelSettings
from caem_jax.readers.annotations import Query
from caem_jax.storage.model_folder import Sizes
from caem_jax.training.cadence import Cadence
from caem_jax.training.group import SeedGroup
from caem_jax.training.step import Trainer

VIDEOS = 32
WORD_WIDTH = 300


def usual_sizes(config: ConfigDict) -> dict[str, int]:
    usual = benchmark_of(config).usual
    return {name: getattr(usual, name) for name in ("feature_width", "words", "rows", "word_classes")}


def usual_videos(config: ConfigDict) -> int:
    return benchmark_of(config).usual.training_videos


def made_up_batches(
    config: ConfigDict, feature_width: int, words: int, rows: int, word_classes: int
) -> tuple[Sizes, TrainBatches]:
    random = np.random.default_rng(0)
    word_width = feature_width if is_aligned(config) else WORD_WIDTH
    sizes = Sizes(feature_width, word_width, ModelSettings.of(config).word_classes or word_classes)
    sums = {
        str(video): running_sums(random.standard_normal((rows, feature_width), np.float32), False)
        for video in range(VIDEOS)
    }
    vocabulary = Vocabulary([f"w{n}" for n in range(500)], random.standard_normal((500, word_width), np.float32))
    queries = []
    for index in range(max(1024, InputSettings.of(config).batch_size)):
        # A quarter are long events, and half start early enough for the release's rule.
        length = random.uniform(0.5, 0.9) if index % 4 == 0 else random.uniform(0.1, 0.4)
        start = random.uniform(0, 0.1 if index % 2 else 1 - length)
        sentence = " ".join(random.choice(vocabulary.words[:500], words))
        queries.append(Query(index, str(index % VIDEOS), sentence, 1.0, ((start, start + length),)))
    sentences = Sentences((query.sentence for query in queries), vocabulary, TextSettings.of(config).max_words)
    return sizes, TrainBatches(
        queries,
        sentences,
        video_store(config, sizes, sums.__getitem__, VIDEOS),
        batch_settings(config, sizes),
    )


def made_up_group(
    config: ConfigDict, inputs: dict[str, int], placement: Placement, seeds: int
) -> tuple[Sizes, SeedGroup, list[TrainBatches]]:
    sizes, batches = made_up_batches(config, **inputs)
    by_seed = [batches.with_settings(dataclasses.replace(batches.settings, seed=seed)) for seed in range(seeds)]
    trainer = Trainer(config, sizes, batches.steps_per_epoch, placement)
    return sizes, SeedGroup(trainer, by_seed, Cadence.of(config).log_every), by_seed
