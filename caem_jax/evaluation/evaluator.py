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
from caem_jax.batch import AnyVideo, Text
from caem_jax.config.settings import Settings
from caem_jax.data import positions
from caem_jax.data.corpus import Corpus
from caem_jax.data.feeds import prefetch
from caem_jax.data.vocabulary import QueryVectors, Sentences, padded_length
from caem_jax.evaluation.answers import Answers, Ranked, score_answers
from caem_jax.inference.ranking import best_in_windows, merged, saliency_of_clips, window_weights
from caem_jax.inference.windows import EncodedVideo, Layout, Windowing, batch_of
from caem_jax.models.build import Params
from caem_jax.models.counterfactual import Counterfactual
from caem_jax.paper.caf import mixed
from caem_jax.paper.heads import Proposals
from caem_jax.readers.annotations import Query

Inputs = tuple[Int[np.ndarray, " batch"], tuple[AnyVideo, Text, jax.Array]]

CACHE_SHARE = 0.25  # of data.cache_gb, for pooled windows


class Work(NamedTuple):
    """Every window of every query's video, in batches of queries of like length."""

    sentences: Sentences
    query: Int[np.ndarray, " windows"]
    window: Int[np.ndarray, " windows"]  # its number in its video
    groups: list[Int[np.ndarray, " batch"]]
    sizes: list[int]  # each batch's places for words


class Evaluator:
    """It answers as `Grounder` does, from the same windows. With `whole`, a method takes each video as one window."""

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
        self._corpus = corpus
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

    def _lay_out(self, video: str, duration: float, whole: bool) -> Layout:
        return self._windowing.layout(self._corpus.features.read(video), duration, duration if whole else None)

    def _encode(self, video: str, duration: float, whole: bool) -> EncodedVideo:
        return self._windowing.encode(self._corpus.features.read(video), duration, self._layout(video, duration, whole))

    def _work(self, queries: Sequence[Query], whole: bool) -> Work:
        size = self._placement.batch_size
        sentences = self.text.sentences(query.sentence for query in queries)
        counts = [len(self._layout(query.video, query.duration, whole).rows) for query in queries]
        owner = np.repeat(np.arange(len(queries)), counts)
        buckets = padded_length(sentences.lengths, self.text.max_words)[owner]
        groups = np.split(np.argsort(buckets, kind="stable"), range(size, len(owner), size))
        window = np.concatenate([np.arange(count) for count in counts])
        return Work(sentences, owner, window, groups, [int(buckets[rows].max()) for rows in groups])

    def input_bytes(self, queries: Sequence[Query]) -> int:
        """What all of `inputs(queries)` take on each device."""
        work = self._work(queries, whole=False)
        video = 4 * self._windowing.sampling.tokens * self._corpus.scan.width
        word = sum(part[0].nbytes for part in work.sentences.table)
        return sum(video + size * word for size in work.sizes) * self._placement.batch_size // self._placement.mesh.size

    def _batch(self, queries: Sequence[Query], whole: bool, work: Work, index: int) -> Inputs:
        placement = self._placement
        own = np.resize(work.groups[index], placement.batch_size)[placement.share]
        videos = (self._encoded(queries[row].video, queries[row].duration, whole) for row in work.query[own])
        video, limits = batch_of(self._windowing.sampling, list(zip(videos, work.window[own].tolist(), strict=True)))
        local = (video, work.sentences.text(work.query[own], work.sizes[index]), limits)
        return work.groups[index], devices.put(local, placement.along(0))

    def inputs(self, queries: Sequence[Query], whole: bool = False) -> Iterator[Inputs]:
        """Each batch's indices among all windows, and inputs. The last is padded, so it can have fewer indices."""
        work = self._work(queries, whole)
        of_batch = functools.partial(self._batch, queries, whole, work)
        return prefetch(of_batch, 0, len(work.groups), self.settings.batches.threads)

    def lowered(self, shapes: Params, queries: Sequence[Query]) -> Iterator[Any]:
        """The programs that `answer` needs for these queries. Once they are compiled, JAX finds them again."""
        work = self._work(queries, whole=False)
        whole = functools.partial(devices.with_shardings, shardings=self._placement.replicated)
        for size in sorted(set(work.sizes)):
            _, (video, text, limits) = self._batch(queries, False, work, work.sizes.index(size))
            answer = self._answer.lower({"params": whole(shapes)}, video, text)
            yield answer
        yield self._top.lower(*whole((answer.out_info.proposals, np.float32(0))), limits)

    def batches(
        self, function: Callable[..., Any], params: Params, queries: Sequence[Query]
    ) -> Iterator[tuple[Int[np.ndarray, " batch"], Any]]:
        """Each batch's query indices, and what a function that `compiled` gave makes of their whole videos."""
        return _results(
            lambda video, text, _: function({"params": params}, video, text), self.inputs(queries, whole=True)
        )

    def proposals(
        self, params: Params, queries: Sequence[Query]
    ) -> Iterator[tuple[Int[np.ndarray, " batch"], Proposals]]:
        """As `batches`, with each branch's proposals."""
        return self.batches(lambda *given: self._answer(*given)[0], params, queries)

    def answer(
        self,
        params: Params,
        queries: Sequence[Query],
        weights: Sequence[float],
        inputs: Iterable[Inputs] | None = None,
        with_saliency: bool = False,
    ) -> list[Answers]:
        """The top moments in seconds and the presence, for each λ in `weights`, from one pass of the model.

        Only each window's best spans leave the devices. `inputs` are those of `queries`, if they are kept there.
        `with_saliency`, the answers for the first λ have the model's own saliency, if it has any.
        """
        depth = self.rules.depth
        layouts = [self._layout(query.video, query.duration, False) for query in queries]
        ends = np.cumsum([len(layout.rows) for layout in layouts])
        tops = np.full((len(weights), ends[-1], depth, 3), np.nan)
        presence = np.empty(ends[-1])
        curves: dict[int, np.ndarray] = {}  # by window
        lambdas = [devices.put(np.float32(weight), self._placement.replicated) for weight in weights]

        def of_batch(video: AnyVideo, text: Text, limits: jax.Array) -> tuple[list[jax.Array], jax.Array, Any]:
            branches, chances, saliency = self._answer({"params": params}, video, text)
            return (
                [self._top(branches, weight, limits) for weight in lambdas],
                chances,
                saliency if with_saliency else None,
            )

        for rows, (found, chances, saliency) in _results(of_batch, self.inputs(queries) if inputs is None else inputs):
            tops[:, rows, : found[0].shape[1]] = np.array(found)[:, : len(rows)]
            presence[rows] = chances[: len(rows)]
            if saliency is not None:
                curves |= zip(rows.tolist(), np.asarray(mixed(saliency, weights[0])), strict=False)

        ranked = np.full((len(weights), len(queries), depth, 3), np.nan)
        by_clip = []
        windows = np.split(np.arange(ends[-1]), ends[:-1])
        for row, own in enumerate(windows):
            shares = window_weights(presence[own])
            for result, of_windows in zip(ranked, tops[:, own], strict=True):
                top = merged(of_windows, shares, layouts[row], self.settings.ranking.nms, depth)
                result[row, : len(top)] = top
            if curves:
                edges = metrics.CLIP_SECONDS * np.arange(queries[row].clips + 1.0)
                by_clip.append(
                    saliency_of_clips(np.stack([curves[n] for n in own]), shares, layouts[row], edges).tolist()
                )
        of_videos = np.array([presence[own].max() for own in windows])
        return [Answers(ranked[0], of_videos, by_clip or None), *(Answers(other, of_videos) for other in ranked[1:])]


def _results(function: Callable[..., Any], inputs: Iterable[Inputs]) -> Iterator[tuple[Int[np.ndarray, " batch"], Any]]:
    """Fetches a batch's results only once the next batch is queued, so that the devices do not wait."""
    queued = []
    for rows, batch in inputs:
        queued.append((rows, function(*batch)))
        if len(queued) > 1:
            yield jax.device_get(queued.pop(0))
    yield from jax.device_get(queued)


def validation_scores(
    ranked: Ranked, queries: Sequence[Query], train_density: Float[np.ndarray, "bins bins"], rules: metrics.Rules
) -> dict[str, float]:
    """The usual scores, and a recall that counts each query by how rare its position is in training."""
    scores = score_answers(Answers(ranked), queries, rules)
    weights = positions.rarity(positions.fractions(queries), train_density)
    return metrics.summarise(scores) | {"balanced_recall": float(np.average(scores[metrics.HEADLINE], weights=weights))}
