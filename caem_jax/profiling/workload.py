"""Made-up inputs of a benchmark's usual sizes, and the arithmetic of their step."""

import math
from typing import Any

import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from caem_jax.batch import Sizes
from caem_jax.config.settings import Settings
from caem_jax.data.batches import TrainBatches
from caem_jax.data.pooling import running_sums
from caem_jax.data.vocabulary import Vocabulary
from caem_jax.devices import Placement
from caem_jax.readers.annotations import Query
from caem_jax.training.data import make_batches
from caem_jax.training.step import SeedGroup, Trainer

VIDEOS = 32
WORD_WIDTH = 300


def usual_sizes(settings: Settings) -> dict[str, int]:
    usual = settings.data.benchmark.usual
    return {name: getattr(usual, name) for name in ("feature_width", "words", "rows", "word_classes")}


def made_up_batches(
    settings: Settings, feature_width: int, words: int, rows: int, word_classes: int
) -> tuple[Sizes, TrainBatches]:
    random = np.random.default_rng(0)
    word_width = feature_width if settings.model.is_aligned else WORD_WIDTH
    sizes = Sizes(feature_width, word_width, settings.model.word_classes or word_classes)
    sums = {
        str(video): running_sums(random.standard_normal((rows, feature_width), np.float32), False)
        for video in range(VIDEOS)
    }
    vocabulary = Vocabulary(
        [f"w{n}" for n in range(500)], random.standard_normal((500, word_width), np.float32), settings.text.max_words
    )
    queries = []
    for index in range(max(1024, settings.batches.batch_size)):
        # A quarter are long events, and half start early enough for the release's rule.
        length = random.uniform(0.5, 0.9) if index % 4 == 0 else random.uniform(0.1, 0.4)
        start = random.uniform(0, 0.1 if index % 2 else 1 - length)
        sentence = " ".join(random.choice(vocabulary.words[:500], words))
        queries.append(Query(index, str(index % VIDEOS), sentence, 1.0, ((start, start + length),)))
    sentences = vocabulary.sentences(query.sentence for query in queries)
    return sizes, make_batches(settings, sizes, queries, sentences, sums.__getitem__, VIDEOS)


def made_up_group(
    settings: Settings, inputs: dict[str, int], placement: Placement, seeds: int
) -> tuple[Sizes, SeedGroup, list[TrainBatches]]:
    sizes, batches = made_up_batches(settings, **inputs)
    by_seed = [batches.with_seed(seed) for seed in range(seeds)]
    trainer = Trainer(settings, sizes, batches.steps_per_epoch, placement)
    return sizes, SeedGroup(trainer, by_seed, settings.train.log_every), by_seed


def product_flops(traced: Any) -> float:
    """For the result of `jitted.trace(...)`, less the work that no output needs."""
    jaxpr = traced.jaxpr.jaxpr
    return _count(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _count(jaxpr: Any) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        params = equation.params
        if name == "dot_general":
            summed = math.prod(equation.invars[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0])
            total += 2 * equation.outvars[0].aval.size * summed
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            total += (
                2 * equation.outvars[0].aval.size * kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            )
        inner = sum(_count(body) for body in core.jaxprs_in_params(params))
        total += inner * (params["length"] if name == "scan" else 1)
    return total
