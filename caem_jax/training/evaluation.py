"""Runs a model over a split, sharded like training, and scores the ranked moments."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int
from ml_collections import ConfigDict

from caem_jax import metrics
from caem_jax.data import positions
from caem_jax.data.annotations import Query
from caem_jax.data.pipeline import prefetch
from caem_jax.data.videos import VideoStore
from caem_jax.data.vocabulary import Sentences, Vocabulary, padded_length
from caem_jax.models.build import Params
from caem_jax.models.counterfactual import Counterfactual, fuse
from caem_jax.spans import rank_moments
from caem_jax.training import devices

TOP_K = max(metrics.RANKS)
Ranked = Float[np.ndarray, "n k 3"]


class Evaluator:
    def __init__(
        self,
        config: ConfigDict,
        model: Counterfactual,
        store: VideoStore,
        vocabulary: Vocabulary,
        placement: devices.Placement,
    ) -> None:
        self.config, self.model, self.store = config, model, store
        self._vocabulary, self._placement = vocabulary, placement
        self.propose = self.compiled(
            lambda variables, video, text: model.apply(variables, video, text, method="propose")
        )

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Jits a function of (variables, video, text) so that every process gets its whole result."""
        return jax.jit(function, out_shardings=self._placement.replicated)

    def batches(
        self, function: Callable[..., Any], params: Params, queries: Sequence[Query]
    ) -> Iterator[tuple[Int[np.ndarray, " b"], Any]]:
        """Each batch's query indices and results. The last batch is padded, so it can have fewer indices."""
        data, placement = self.config.data, self._placement
        sentences = Sentences((query.sentence for query in queries), self._vocabulary, data.max_words)
        buckets = padded_length(sentences.lengths, data.max_words)
        groups = np.split(
            np.argsort(buckets, kind="stable"),
            range(placement.batch_size, len(queries), placement.batch_size),
        )

        def inputs(index: int) -> Any:
            rows = np.resize(groups[index], placement.batch_size)
            own = rows[placement.share]
            local = (
                self.store.batch([queries[row].video for row in own]),
                sentences.text(own, buckets[rows].max()),
            )
            return devices.put(local, placement.inputs)

        for rows, batch in zip(groups, prefetch(inputs, 0, len(groups), data.threads), strict=True):
            yield rows, jax.device_get(function({"params": params}, *batch))

    def rank(self, params: Params, queries: Sequence[Query], weights: Sequence[float]) -> list[Ranked]:
        """The top moments in seconds, for each λ in `weights`, from one pass of the model."""
        ranked = [np.full((len(queries), TOP_K, 3), np.nan) for _ in weights]
        durations = np.array([query.duration for query in queries])
        for rows, branches in self.batches(self.propose, params, queries):
            branches = jax.tree.map(functools.partial(np.take, indices=range(len(rows)), axis=1), branches)
            for result, weight in zip(ranked, weights, strict=True):
                spans, scores = fuse(branches, weight, self.config.caf.offsets)
                top = rank_moments(np.asarray(spans), np.asarray(scores), durations[rows], self.config.eval.nms, TOP_K)
                result[rows, : top.shape[1]] = top
        return ranked


def score_ranked(ranked: Float[np.ndarray, "n k _"], queries: Sequence[Query]) -> metrics.PerQuery:
    durations = np.array([query.duration for query in queries])
    return metrics.score_queries(ranked[..., :2], [query.windows for query in queries], durations)


def validation_scores(
    ranked: Ranked, queries: Sequence[Query], train_density: Float[np.ndarray, "bins bins"]
) -> dict[str, float]:
    """The usual scores, and a recall that counts each query by how rare its position is in training."""
    scores, weights = score_ranked(ranked, queries), positions.rarity(positions.fractions(queries), train_density)
    return metrics.summarise(scores) | {"balanced_recall": float(np.average(scores[metrics.HEADLINE], weights=weights))}


def blind_baselines(train: Sequence[Query], tests: dict[str, list[Query]]) -> dict[str, Any]:
    """What bias alone earns: the whole video, and the fixed window that does best on train."""
    windows = {
        "whole video": (0.0, 1.0),
        "best fixed window": positions.best_fixed_window(positions.fractions(train))[0],
    }

    def scores(window: tuple[float, float], queries: list[Query]) -> dict[str, float]:
        return metrics.summarise(score_ranked(np.array([[np.multiply(window, q.duration)] for q in queries]), queries))

    return {
        name: {
            "window": window,
            "splits": {split: scores(window, queries) for split, queries in tests.items()},
        }
        for name, window in windows.items()
    }
