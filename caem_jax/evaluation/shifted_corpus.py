"""A corpus under DCM's shift. Train stays as it is, since the blind baselines are fitted to it."""

import copy
import dataclasses

import numpy as np
from jaxtyping import Float

from caem_jax.data.corpus import Corpus
from caem_jax.data.sources import benchmark_of
from caem_jax.evaluation.shifts import shift_queries, shift_rows


def shifted(corpus: Corpus, seconds: float) -> Corpus:
    drop_long = benchmark_of(corpus.config).has_long_moments
    moved = {
        split: queries if split == "train" else shift_queries(queries, seconds=seconds, drop_long=drop_long)
        for split, queries in corpus.splits.items()
    }
    durations = {query.video: query.duration for query in corpus.queries()}

    def read(video: str) -> Float[np.ndarray, "n d"]:
        return shift_rows(corpus.features.read(video), video, durations[video], seconds=seconds)

    features = copy.copy(corpus.features)
    features.read = read  # type: ignore[method-assign]
    return dataclasses.replace(corpus, splits={split: own for split, own in moved.items() if own}, features=features)
