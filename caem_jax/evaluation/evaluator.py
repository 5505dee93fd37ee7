"""Runs a model over a split, sharded like training, and scores the ranked moments."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from caem_jax import devices, metrics
from caem_jax.batch import AnyVideo, Text
from caem_jax.config.settings import Settings
from caem_jax.data import positions
from caem_jax.data.feeds import prefetch
from caem_jax.data.pooling import VideoStore
from caem_jax.data.vocabulary import QueryVectors, Sentences, padded_length
from caem_jax.inference.ranking import TOP_K, top_moments
from caem_jax.models.build import Params
from caem_jax.models.counterfactual import Counterfactual
from caem_jax.readers.annotations import Query
from caem_jax.spans import in_seconds

Ranked = Float[np.ndarray, "queries ranks 3"]
Inputs = tuple[Int[np.ndarray, " batch"], tuple[AnyVideo, Text]]


class Answers(NamedTuple):
    ranked: Ranked
    presence: Float[np.ndarray, " queries"] | None = None  # None from a method that cannot tell


class Evaluator:
    def __init__(
        self,
        settings: Settings,
        model: Counterfactual,
        store: VideoStore,
        text: QueryVectors,
        placement: devices.Placement,
    ) -> None:
        self.settings = settings
        self.model = model
        self.store = store
        self.text = text
        self._placement = placement
        self.propose = self.compiled(
            lambda variables, video, text: model.apply(variables, video, text, method="propose")
        )
        self._top = self.compiled(functools.partial(top_moments, settings.ranking))

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Jits a function so that every process gets its whole result."""
        return jax.jit(function, out_shardings=self._placement.replicated)

    def _groups(self, queries: Sequence[Query]) -> tuple[Sentences, list[Int[np.ndarray, " batch"]], list[int]]:
        """Batches of queries of like length: their indices, and their places for words."""
        size = self._placement.batch_size
        sentences = self.text.sentences(query.sentence for query in queries)
        buckets = padded_length(sentences.lengths, self.text.max_words)
        groups = np.split(np.argsort(buckets, kind="stable"), range(size, len(queries), size))
        return sentences, groups, [int(buckets[rows].max()) for rows in groups]

    def input_bytes(self, queries: Sequence[Query]) -> int:
        """What all of `inputs(queries)` take on each device."""
        sentences, _, sizes = self._groups(queries)
        video = 4 * self.store.sampling.tokens * self.store.width
        word = sum(part[0].nbytes for part in sentences.table)
        return sum(video + size * word for size in sizes) * self._placement.batch_size // self._placement.mesh.size

    def inputs(self, queries: Sequence[Query]) -> Iterator[Inputs]:
        """Each batch's query indices and inputs. The last batch is padded, so it can have fewer indices."""
        (sentences, groups, sizes) = self._groups(queries)
        placement = self._placement

        def of_batch(index: int) -> Inputs:
            own = np.resize(groups[index], placement.batch_size)[placement.share]
            seconds = np.array([queries[row].duration for row in own], np.float32)
            video = self.store.sampling.video(*self.store.batch([queries[row].video for row in own]), seconds)
            local = (video, sentences.text(own, sizes[index]))
            return groups[index], devices.put(local, placement.along(0))

        return prefetch(of_batch, 0, len(groups), self.settings.batches.threads)

    def batches(
        self, function: Callable[..., Any], params: Params, queries: Sequence[Query]
    ) -> Iterator[tuple[Int[np.ndarray, " batch"], Any]]:
        """Each batch's query indices, and the results of a function that `compiled` gave."""
        return _results(functools.partial(function, {"params": params}), self.inputs(queries))

    def answer(
        self, params: Params, queries: Sequence[Query], weights: Sequence[float], inputs: Iterable[Inputs] | None = None
    ) -> list[Answers]:
        """The top moments in seconds, for each λ in `weights`, from one pass of the model.

        Only they leave the devices. `inputs` are those of `queries`, if the caller keeps them there.
        """
        ranked = [np.full((len(queries), TOP_K, 3), np.nan) for _ in weights]
        durations = np.array([query.duration for query in queries])
        lambdas = [devices.put(np.float32(weight), self._placement.replicated) for weight in weights]

        def of_batch(video: AnyVideo, text: Text) -> list[jax.Array]:
            branches = self.propose({"params": params}, video, text)
            return [self._top(branches, weight) for weight in lambdas]

        for rows, tops in _results(of_batch, self.inputs(queries) if inputs is None else inputs):
            for result, top in zip(ranked, tops, strict=True):
                result[rows, : top.shape[1]] = in_seconds(top[: len(rows)], durations[rows])
        return [Answers(top) for top in ranked]


def _results(function: Callable[..., Any], inputs: Iterable[Inputs]) -> Iterator[tuple[Int[np.ndarray, " batch"], Any]]:
    """Fetches a batch's results only once the next batch is queued, so that the devices do not wait."""
    queued = []
    for rows, batch in inputs:
        queued.append((rows, function(*batch)))
        if len(queued) > 1:
            yield jax.device_get(queued.pop(0))
    yield from jax.device_get(queued)


def score_ranked(ranked: Float[np.ndarray, "queries ranks 3"], queries: Sequence[Query]) -> metrics.PerQuery:
    durations = np.array([query.duration for query in queries])
    truths = [query.windows for query in queries]
    scores = metrics.score_queries(ranked[..., :2], truths, durations)
    return scores | {"mAP": metrics.average_precision(ranked, truths).mean(axis=1)}


def validation_scores(
    ranked: Ranked, queries: Sequence[Query], train_density: Float[np.ndarray, "bins bins"]
) -> dict[str, float]:
    """The usual scores, and a recall that counts each query by how rare its position is in training."""
    scores = score_ranked(ranked, queries)
    weights = positions.rarity(positions.fractions(queries), train_density)
    return metrics.summarise(scores) | {"balanced_recall": float(np.average(scores[metrics.HEADLINE], weights=weights))}
