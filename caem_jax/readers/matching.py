"""Pairs predictions with queries: by id, by video and sentence, or by order. It refuses to guess."""

import collections
import difflib
import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from caem_jax.errors import CaemError, quoted
from caem_jax.readers import fields
from caem_jax.readers.annotations import Annotations, Query
from caem_jax.readers.layouts import Window
from caem_jax.readers.predictions import Prediction

RESPELLING = 0.6  # Sentences less alike than this are different sentences.
_MOST_COMPARISONS = 100  # for one video, when looking for a respelt sentence

Pairs = list[tuple[Query, Prediction]]


class Matching(NamedTuple):
    by_qid: dict[str | int, Prediction]
    method: str
    unused: int  # predictions for queries that the annotations lack


@functools.lru_cache(maxsize=1 << 16)
def _plain(sentence: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", sentence).lower())


def _alike(a: str, b: str) -> bool:
    a = _plain(a)
    b = _plain(b)
    return a == b or difflib.SequenceMatcher(None, a[:300], b[:300], autojunk=False).ratio() >= RESPELLING


class _Matcher:
    def __init__(self, annotations: Annotations, predictions: Sequence[Prediction], source: object) -> None:
        self._annotations = annotations
        self._source = source
        self._rows = annotations.every_row()
        self._kept = {query.qid for query in annotations.queries}
        ids = fields.VideoIds({query.video for query in self._rows}, annotations.path)
        predictions = _with_ids_in_place(annotations, predictions, ids)
        spelt = {video: ids.find(video) or video for video in {p.video for p in predictions} if video}
        self._predictions = [p._replace(video=spelt[p.video]) if p.video else p for p in predictions]

    def _refuse(self, prediction: Prediction, problem: str) -> CaemError:
        return CaemError(f"{self._source}, {prediction.place}: {problem}")

    def pairs(self) -> tuple[Pairs, str]:
        by_id = self._by_id()
        if by_id is not None:
            return by_id, "id"
        if not all(p.video for p in self._predictions):
            if self._annotations.has_ids and any(p.qid is not None for p in self._predictions):
                raise self._refuse(self._predictions[0], "its ids are not the annotations'. Give each its query's qid.")
            numbered = {str(p.qid): p for p in self._predictions}
            if len(numbered) == len(self._predictions) and numbered.keys() == {str(q.qid) for q in self._rows}:
                return self._in_order(self._rows, [numbered[str(query.qid)] for query in self._rows]), "row number"
            return self._in_order(self._rows, self._predictions), "order"
        queries = collections.defaultdict(list)
        predictions = collections.defaultdict(list)
        for query in self._rows:
            queries[query.video].append(query)
        for prediction in self._predictions:
            predictions[prediction.video].append(prediction)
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
            found = queries[prediction.video, hint if by_number else _plain(prediction.sentence or "")]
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
        queries = {str(query.qid): query for query in self._rows}
        pairs = [(queries[str(p.qid)], p) for p in predictions if str(p.qid) in queries]
        if not has_ids:
            borne_out = all(q.video == p.video and _plain(q.sentence) == _plain(p.sentence or "") for q, p in pairs)
            if not borne_out or len(pairs) < len(predictions):
                return None
        seen: dict[str | int, Prediction] = {}
        for query, prediction in pairs:
            if prediction.video not in (None, query.video) or not _alike(
                query.sentence, prediction.sentence or query.sentence
            ):
                raise self._refuse(
                    prediction,
                    f"the id {quoted(query.qid)} is {quoted(query.sentence)} of {query.video} in "
                    f"{self._annotations.path}, "
                    "but another query here. Use the annotations that were predicted for, "
                    "or leave the ids unread with --prediction_fields=qid=.",
                )
            first = seen.setdefault(query.qid, prediction)
            if first is not prediction:
                raise self._refuse(
                    prediction, f"the id {quoted(query.qid)} was predicted before ({first.place}). Keep one."
                )
        return pairs or None

    def _by_sentence(self, queries: list[Query], predictions: list[Prediction]) -> Pairs | None:
        """None where sentences are absent or respelt, so that order must decide."""
        asked = collections.defaultdict(list)
        given = collections.defaultdict(list)
        for query in queries:
            asked[_plain(query.sentence)].append(query)
        for prediction in predictions:
            if prediction.sentence is None:
                return None
            given[_plain(prediction.sentence)].append(prediction)
        strangers = [sentence for sentence in given if sentence not in asked]
        unanswered = [sentence for sentence in asked if sentence not in given]
        # Order can only decide between sentences that stand in the same place, so those are compared first.
        suspects = itertools.chain(zip(unanswered, strangers, strict=False), itertools.product(unanswered, strangers))
        if any(itertools.starmap(_alike, itertools.islice(suspects, _MOST_COMPARISONS))):
            return None
        pairs: Pairs = []
        for sentence in [sentence for sentence in given if sentence in asked]:
            # A repeated sentence with one answer throughout needs no order.
            same_answer = all(_ends(p) == _ends(given[sentence][0]) for p in given[sentence])
            if same_answer and len(given[sentence]) > len(asked[sentence]):
                given[sentence] = given[sentence][: len(asked[sentence])]
            pairs += self._in_order(asked[sentence], given[sentence])
        return pairs

    def _in_order(self, queries: list[Query], predictions: list[Prediction]) -> Pairs:
        if len(predictions) != len(queries):
            queries = [query for query in queries if query.qid in self._kept] or queries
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


def _ends(prediction: Prediction) -> list[tuple[float, float]]:
    return [span[:2] for span in prediction.spans]


def _with_ids_in_place(
    annotations: Annotations, predictions: Sequence[Prediction], videos: fields.VideoIds
) -> Sequence[Prediction]:
    """A key or a bare "id" may name a video or a query, and only the annotations can tell which."""
    qids = {str(query.qid) for query in annotations.every_row()}
    if all(p.video is None and p.qid is not None and str(p.qid) not in qids for p in predictions):
        if all(videos.find(str(p.qid)) for p in predictions):
            return [p._replace(video=str(p.qid), qid=None) for p in predictions]
    elif all(p.qid is None and p.video in qids and not videos.find(p.video or "") for p in predictions):
        return [p._replace(qid=p.video, video=None) for p in predictions]
    return predictions


def match(
    annotations: Annotations,
    predictions: Sequence[Prediction],
    source: object,
    hints: Sequence[int | Window] | None = None,
) -> Matching:
    matcher = _Matcher(annotations, predictions, source)
    pairs, method = matcher.hinted(hints) if hints else matcher.pairs()
    if not pairs:
        first = predictions[0]
        query = annotations.queries[0]
        raise CaemError(
            f"No prediction in {source} is for a query of {annotations.path}. The first is for the video "
            f"{quoted(first.video)} and {quoted(first.sentence)}, and the annotations begin with "
            f"{quoted(query.video)} and {quoted(query.sentence)}. Check that both are of one split, "
            "or say where the video and the query lie with --prediction_fields."
        )
    used = len({id(prediction) for _, prediction in pairs})
    return Matching({query.qid: prediction for query, prediction in pairs}, method, len(predictions) - used)
