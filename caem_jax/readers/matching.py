"""Pairs predictions with queries: by id, by video and sentence, or by order. It refuses to guess."""

import collections
import difflib
import functools
import itertools
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from etils import epy

from caem_jax.errors import CaemError, argument, quoted
from caem_jax.readers import fields
from caem_jax.readers.annotations import Annotations, Query
from caem_jax.readers.layouts import Window
from caem_jax.readers.predictions import Prediction, PredictionFile, joined

RESPELLING = 0.6  # Sentences less alike than this are different sentences.
_MOST_COMPARISONS = 100  # for one video, when looking for a respelt sentence

Pairs = list[tuple[Query, Prediction]]


class Matching(NamedTuple):
    by_query: dict[Query, Prediction]  # with videos spelt as in the annotations
    method: str
    unused: int  # predictions for queries that the annotations lack


@functools.lru_cache(maxsize=1 << 16)
def _plain(sentence: str | None) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", sentence or "").lower())


def _alike(a: str, b: str) -> bool:
    a = _plain(a)
    b = _plain(b)
    return a == b or difflib.SequenceMatcher(None, a[:300], b[:300], autojunk=False).ratio() >= RESPELLING


class _Matcher:
    def __init__(self, annotations: Annotations, file: PredictionFile, source: object) -> None:
        self._annotations = annotations
        self._source = source
        self._rows = annotations.rows
        self._kept = set(annotations.queries)
        ids = fields.VideoIds({query.video for query in self._rows + annotations.absent}, annotations.path)
        spelt = functools.cache(lambda video: video and (ids.find(video) or video))
        self._predictions = [
            p._replace(
                video=spelt(p.video), videos=list(map(spelt, p.videos)), ranked_videos=list(map(spelt, p.ranked_videos))
            )
            for p in _with_ids_in_place(annotations, file.predictions, ids)
        ]
        # Where every sentence is one of the annotations', a similar one is another query's, and no respelling.
        sentences = {_plain(query.sentence) for query in self._rows + annotations.absent}
        self._is_exact = file.is_search or all(_plain(p.sentence) in sentences for p in self._predictions)

    def take_absent(self) -> Pairs:
        """Sets aside the predictions that fit an absent query and no other, since its id may be another's too."""
        annotations = self._annotations
        if not annotations.absent:
            return []
        numbered = set() if annotations.has_ids else set(self._rows)
        holders: dict[object, list[Query]] = collections.defaultdict(list)
        for query in annotations.asked:
            qid = None if query in numbered else query.qid
            for video, sentence in itertools.product((query.video, None), (query.sentence, None)):
                for key in _keys(qid, video, sentence):
                    holders[key].append(query)
        pairs: Pairs = []
        others = []
        for prediction in self._predictions:
            keys = _keys(prediction.qid, prediction.video, prediction.sentence)
            found = next((holders[key] for key in keys if key in holders), [])
            if found and all(query.absent for query in found):
                pairs += [(query, prediction) for query in found]
            else:
                others.append(prediction)
        taken = {query for query, _ in pairs}
        self._rows = [query for query in self._rows if query not in taken]
        self._predictions = others
        return pairs

    def _refuse(self, prediction: Prediction, problem: str) -> CaemError:
        return CaemError(f"{self._source}, {prediction.place}: {problem}")

    def pairs(self) -> tuple[Pairs, str]:
        by_id = self._by_id()
        if by_id is not None:
            return by_id, "id"
        if any(p.videos for p in self._predictions) and (pairs := self._by_sentence(self._rows, self._predictions)):
            return pairs, "sentence"
        if not all(p.video for p in self._predictions):
            if self._annotations.has_ids and any(p.qid is not None for p in self._predictions):
                raise self._refuse(self._predictions[0], "its ids are not the annotations'. Give each its query's qid.")
            numbered = {str(p.qid): p for p in self._predictions}
            if len(numbered) == len(self._predictions) and numbered.keys() == {str(q.qid) for q in self._rows}:
                return self._in_order(self._rows, [numbered[str(query.qid)] for query in self._rows]), "row number"
            return self._in_order(self._rows, self._predictions), "order"
        queries = epy.groupby(self._rows, key=lambda query: query.video)
        predictions = epy.groupby(self._predictions, key=lambda prediction: prediction.video)
        pairs = []
        methods = set()
        for video in [video for video in queries if video in predictions]:
            found = self._by_sentence(queries[video], predictions[video])
            methods.add("video and order" if found is None else "video and sentence")
            pairs += self._in_order(queries[video], predictions[video]) if found is None else found
        return pairs, ", or ".join(sorted(methods, reverse=True))

    def hinted(self, hints: Sequence[int | Window]) -> tuple[Pairs, str]:
        """Each hint is the query's number within its video, or its true moment, for repeated sentences."""
        by_number = isinstance(hints[0], int)
        queries: dict[object, list[Query]] = collections.defaultdict(list)
        counts: collections.Counter[str] = collections.Counter()
        for query in self._rows:
            queries[query.video, counts[query.video] if by_number else _plain(query.sentence)].append(query)
            counts[query.video] += 1
        if by_number and 0 not in hints:
            raise self._refuse(self._predictions[0], "no key ends in -0. Number each video's queries from 0.")
        pairs: Pairs = []
        for prediction, hint in zip(self._predictions, hints, strict=True):
            found = queries[prediction.video, hint if by_number else _plain(prediction.sentence)]
            if by_number and not found and counts[prediction.video or ""]:
                raise self._refuse(
                    prediction,
                    f"{prediction.video} has fewer queries than that in {self._annotations.path}. "
                    "Use the annotations that were predicted for.",
                )
            if len(found) > 1 and not isinstance(hint, int):
                found = [query for query in found if self._is_labelled(query, hint)]
            pairs += [(query, prediction) for query in found]
        return pairs, "video and number" if by_number else "video and sentence"

    def _is_labelled(self, query: Query, moment: Window) -> bool:
        windows = self._annotations.unclipped.get(query.qid, query.windows)
        return any(abs(start - moment[0]) + abs(end - moment[1]) < 0.05 for start, end in windows)

    def _by_id(self) -> Pairs | None:
        """Row numbers stand in for missing ids, but only where videos and sentences bear them out."""
        predictions = self._predictions
        has_ids = self._annotations.has_ids
        if any(p.qid is None for p in predictions):
            return None
        queries = {str(query.qid): query for query in sorted(self._rows, key=lambda query: not query.absent)}
        pairs = [(queries[str(p.qid)], p) for p in predictions if str(p.qid) in queries]
        if not has_ids:
            borne_out = all((p.videos or q.video == p.video) and _says(p, q) for q, p in pairs)
            if not borne_out or len(pairs) < len(predictions):
                return None
        if not pairs:
            return None
        pairs = [(q, p) for q, p in pairs if p.video in (None, q.video) or not _says(p, q)]
        seen: dict[str | int, Prediction] = {}
        for query, prediction in pairs:
            is_elsewhere = prediction.video not in (None, query.video)
            if is_elsewhere and prediction.sentence is None:
                raise self._refuse(
                    prediction,
                    f"the id {quoted(query.qid)} is of {query.video} in {self._annotations.path}, and of "
                    f"{prediction.video} here. If the system chose the video, give {argument('corpus', True)}. If it "
                    f"is another query, give its file as {argument('absent')}, or use the annotations that were "
                    "predicted for.",
                )
            if is_elsewhere or not _alike(query.sentence, prediction.sentence or query.sentence):
                raise self._refuse(
                    prediction,
                    f"the id {quoted(query.qid)} is {quoted(query.sentence)} of {query.video} in "
                    f"{self._annotations.path}, but another query here. Use the annotations that were predicted for, "
                    f"or leave the ids unread with {argument('prediction_fields', 'qid=')}.",
                )
            first = seen.setdefault(query.qid, prediction)
            if first is not prediction:
                raise self._refuse(
                    prediction,
                    f"the id {quoted(query.qid)} was predicted before ({first.place}). "
                    "Keep one, or give each its video if one is for an absent query.",
                )
        return pairs

    def _by_sentence(self, queries: list[Query], predictions: list[Prediction]) -> Pairs | None:
        """None where sentences are absent or respelt, so that order must decide."""
        if any(prediction.sentence is None for prediction in predictions):
            return None
        asked = epy.groupby(queries, key=lambda query: _plain(query.sentence))
        given = epy.groupby(predictions, key=lambda prediction: _plain(prediction.sentence))
        strangers = [sentence for sentence in given if sentence not in asked]
        unanswered = [sentence for sentence in asked if sentence not in given]
        # Order can only decide between sentences that stand in the same place, so those are compared first.
        suspects = itertools.chain(zip(unanswered, strangers, strict=False), itertools.product(unanswered, strangers))
        if not self._is_exact and any(itertools.starmap(_alike, itertools.islice(suspects, _MOST_COMPARISONS))):
            return None
        pairs: Pairs = []
        for sentence in [sentence for sentence in given if sentence in asked]:
            rows = given[sentence]
            count = len(asked[sentence])
            # A repeated sentence with one answer throughout needs no order.
            if len(rows) != count and all(_ends(p) == _ends(rows[0]) for p in rows):
                rows = rows[:1] * count
            elif len(rows) > count and all(len(p.spans) == 1 and math.isfinite(p.spans[0][2]) for p in rows):
                rows = [joined(rows)] * count
            pairs += self._in_order(asked[sentence], rows)
        return pairs

    def _in_order(self, queries: list[Query], predictions: list[Prediction]) -> Pairs:
        if len(predictions) != len(queries):
            queries = [query for query in queries if query in self._kept] or queries
        if len(predictions) != len(queries):
            raise self._refuse(
                predictions[0],
                f"{len(predictions):,} predictions cannot be told apart among {len(queries):,} queries of "
                f"{self._annotations.path}. Give every query one prediction with its exact sentence, "
                "or give both files ids.",
            )
        sentences = {_plain(query.sentence) for query in queries}
        for query, prediction in zip(queries, predictions, strict=True):
            plain = _plain(prediction.sentence or query.sentence)
            if plain != _plain(query.sentence) and (plain in sentences or not _alike(query.sentence, plain)):
                raise self._refuse(
                    prediction,
                    f"{quoted(prediction.sentence)} stands where the annotations have {quoted(query.sentence)}. "
                    "Keep their order and sentences, or give both files ids.",
                )
        return list(zip(queries, predictions, strict=True))


def _says(prediction: Prediction, query: Query) -> bool:
    return _plain(prediction.sentence) == _plain(query.sentence)


def _keys(qid: str | int | None, video: str | None, sentence: str | None) -> list[object]:
    """What tells a query, the surest first."""
    plain = sentence and _plain(sentence)
    keys: list[object] = [] if qid is None else [(str(qid), video, plain)]
    if video and sentence:
        keys += [(None, video, plain)] + ([] if qid is None else [(str(qid), video, None)])
    return keys


def _ends(prediction: Prediction) -> list[object]:
    return [*(span[:2] for span in prediction.spans), *prediction.videos]


def _with_ids_in_place(
    annotations: Annotations, predictions: Sequence[Prediction], videos: fields.VideoIds
) -> Sequence[Prediction]:
    """A key or a bare "id" may name a video or a query, and only the annotations can tell which."""
    qids = {str(query.qid) for query in annotations.rows + annotations.absent}
    if all(p.video is None and p.qid is not None and str(p.qid) not in qids for p in predictions):
        if all(videos.find(str(p.qid)) for p in predictions):
            return [p._replace(video=str(p.qid), qid=None) for p in predictions]
    elif all(p.qid is None and p.video in qids and not videos.find(p.video or "") for p in predictions):
        return [p._replace(qid=p.video, video=None) for p in predictions]
    return predictions


def match(annotations: Annotations, file: PredictionFile, source: object) -> Matching:
    matcher = _Matcher(annotations, file, source)
    absent = [] if file.hints else matcher.take_absent()
    taken = len({id(prediction) for _, prediction in absent})
    if taken == len(file.predictions):
        raise CaemError(f"{source} answers only absent queries. Add the lines for {annotations.path} to it.")
    pairs, method = matcher.hinted(file.hints) if file.hints else matcher.pairs()
    if not pairs:
        first = file.predictions[0]
        query = annotations.queries[0]
        raise CaemError(
            f"No prediction in {source} is for a query of {annotations.path}. The first is for the video "
            f"{quoted(first.video)} and {quoted(first.sentence)}, and the annotations begin with {quoted(query.video)} "
            f"and {quoted(query.sentence)}. Check that both are of one split, give {argument('corpus', True)} if the "
            f"system chose the videos, or say where the video and the query lie with {argument('prediction_fields')}."
        )
    used = taken + len({id(prediction) for _, prediction in pairs})
    return Matching(dict(pairs + absent), method, len(file.predictions) - used)
