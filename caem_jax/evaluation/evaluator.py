"""Runs a model over a split, sharded like training, and scores the ranked moments."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cachetools
import jax
import numpy as np
from jaxtyping import Float, Int

from caem_jax import devices, metrics
from caem_jax.backbones.build import Params
from caem_jax.backbones.counterfactual import Counterfactual
from caem_jax.batch import AnyVideo, Text
from caem_jax.config.settings import Settings
from caem_jax.data import positions
from caem_jax.data.corpus import Corpus
from caem_jax.data.feeds import prefetch
from caem_jax.data.vocabulary import QueryVectors, Sentences, padded_length
from caem_jax.evaluation.answers import Answers, Ranked, score_answers
from caem_jax.inference.answering import WindowBatch, answer_windows
from caem_jax.inference.ranking import best_in_windows
from caem_jax.inference.windows import EncodedVideo, Windowing, WindowLayout, batch_of
from caem_jax.paper.heads import Proposals
from caem_jax.readers.annotations import Query

CACHE_SHARE = 0.25  # of data.cache_gb, for pooled windows


class Batching(NamedTuple):
    """Every window of every query's video, in batches of queries of like length."""

    sentences: Sentences
    query: Int[np.ndarray, " windows"]
    window: Int[np.ndarray, " windows"]  # its number in its video
    groups: list[Int[np.ndarray, " batch"]]
    sizes: list[int]  # each batch's places for words


class Evaluator:
    """Answers a corpus's queries as `Grounder` would, on all devices. With `whole`, each video is one window."""

    def __init__(
        self,
        settings: Settings,
        model: Counterfactual,
        windowing: Windowing,
        corpus: Corpus,
        text: QueryVectors,
        placement: devices.Placement,
    ) -> None:
        self.settings = settings
        self.rules = settings.scoring.rules
        self.model = model
        self.text = text
        self._windowing = windowing
        self.corpus = corpus
        self._placement = placement
        self._answer = self.compiled(functools.partial(model.apply, method="answer"))
        self._top = self.compiled(functools.partial(best_in_windows, settings.ranking, top_k=self.rules.depth))
        self._layout = functools.cache(self._lay_out)
        room = int(CACHE_SHARE * settings.batches.cache_gb * 1e9)
        cache: cachetools.LRUCache = cachetools.LRUCache(room, lambda video: video.inputs.tokens.nbytes)
        self._encoded = cachetools.cached(cache, lock=threading.Lock())(self._encode)

    def compiled(self, function: Callable[..., Any]) -> Any:
        """Jits a function so that every process gets its whole result."""
        return jax.jit(function, out_shardings=self._placement.replicated)

    def _lay_out(self, video: str, duration: float, whole: bool) -> WindowLayout:
        return self._windowing.layout(self.corpus.features.read(video), duration, duration if whole else None)

    def _encode(self, video: str, duration: float, whole: bool) -> EncodedVideo:
        return self._windowing.encode(self.corpus.features.read(video), duration, self._layout(video, duration, whole))

    def _batching(self, queries: Sequence[Query], whole: bool) -> Batching:
        size = self._placement.batch_size
        sentences = self.text.sentences(query.sentence for query in queries)
        counts = [len(self._layout(query.video, query.duration, whole).rows) for query in queries]
        owner = np.repeat(np.arange(len(queries)), counts)
        buckets = padded_length(sentences.lengths, self.text.max_words)[owner]
        groups = np.split(np.argsort(buckets, kind="stable"), range(size, len(owner), size))
        window = np.concatenate([np.arange(count) for count in counts])
        return Batching(sentences, owner, window, groups, [int(buckets[rows].max()) for rows in groups])

    def input_bytes(self, queries: Sequence[Query]) -> int:
        """What all of `inputs(queries)` take on each device."""
        batching = self._batching(queries, whole=False)
        video = 4 * self._windowing.sampling.tokens * self.corpus.scan.width
        word = sum(part[0].nbytes for part in batching.sentences.table)
        return (
            sum(video + size * word for size in batching.sizes)
            * self._placement.batch_size
            // self._placement.mesh.size
        )

    def _batch(self, queries: Sequence[Query], whole: bool, batching: Batching, index: int) -> WindowBatch:
        placement = self._placement
        own = np.resize(batching.groups[index], placement.batch_size)[placement.share]
        videos = (self._encoded(queries[row].video, queries[row].duration, whole) for row in batching.query[own])
        video, limits = batch_of(
            self._windowing.sampling, list(zip(videos, batching.window[own].tolist(), strict=True))
        )
        local = (video, batching.sentences.text(batching.query[own], batching.sizes[index]), limits)
        return batching.groups[index], devices.put(local, placement.along(0))

    def inputs(self, queries: Sequence[Query], whole: bool = False) -> Iterator[WindowBatch]:
        """Each batch's indices among all windows, and inputs. The last is padded, so it can have fewer indices."""
        batching = self._batching(queries, whole)
        of_batch = functools.partial(self._batch, queries, whole, batching)
        return prefetch(of_batch, 0, len(batching.groups), self.settings.batches.threads)

    def lowered(self, shapes: Params, queries: Sequence[Query]) -> Iterator[Any]:
        """The programs that `answer` needs for these queries. Once they are compiled, JAX finds them again."""
        batching = self._batching(queries, whole=False)
        whole = functools.partial(devices.with_shardings, shardings=self._placement.replicated)
        for size in sorted(set(batching.sizes)):
            _, (video, text, limits) = self._batch(queries, False, batching, batching.sizes.index(size))
            answer = self._answer.lower({"params": whole(shapes)}, video, text)
            yield answer
        yield self._top.lower(*whole((answer.out_info.proposals, np.float32(0))), limits)

    def answer(
        self,
        params: Params,
        queries: Sequence[Query],
        weights: Sequence[float],
        inputs: Iterable[WindowBatch] | None = None,
        with_saliency: bool = False,
    ) -> list[Answers]:
        """The top moments in seconds and the presence, for each λ in `weights`, from one pass of the model.

        Only each window's best spans leave the devices. `inputs` are those of `queries`, if they are kept there.
        `with_saliency`, the answers for the first λ have the model's own saliency, if it has any.
        """
        depth = self.rules.depth
        layouts = [self._layout(query.video, query.duration, False) for query in queries]
        on_device = {weight: devices.put(np.float32(weight), self._placement.replicated) for weight in weights}

        def network(video: AnyVideo, text: Text) -> Any:
            answer = self._answer({"params": params}, video, text)
            return answer if with_saliency else answer._replace(saliency=None)

        def rank(branches: Proposals, weight: float, limits: jax.Array) -> jax.Array:
            return self._top(branches, on_device[weight], limits)

        batches = self.inputs(queries) if inputs is None else inputs
        found = answer_windows(network, rank, weights, batches, [len(layout.rows) for layout in layouts])
        ranked = np.full((len(weights), len(queries), depth, 3), np.nan)
        saliency = []
        for row, (own, layout) in enumerate(zip(found, layouts, strict=True)):
            for result, top in zip(ranked, own.moments(layout, self.settings.ranking.nms, depth), strict=True):
                result[row, : len(top)] = top
            if own.saliency is not None:
                saliency.append(own.clip_saliency(layout, queries[row].clips).tolist())
        presence = np.array([own.presence.max() for own in found], float)
        return [Answers(ranked[0], presence, saliency or None), *(Answers(other, presence) for other in ranked[1:])]


def validation_scores(
    ranked: Ranked, queries: Sequence[Query], train_density: Float[np.ndarray, "bins bins"], rules: metrics.Rules
) -> dict[str, float]:
    """The usual scores, and a recall that counts each query by how rare its position is in training."""
    scores = score_answers(Answers(ranked), queries, rules)
    weights = positions.rarity(positions.fractions(queries), train_density)
    return metrics.summarise(scores) | {"balanced_recall": float(np.average(scores[metrics.HEADLINE], weights=weights))}
