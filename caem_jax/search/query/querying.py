"""The queries of a `VideoLibrary`: its searches, their curves and remarks, and examples to search for."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.encoders.extractor import SPEECH_RATE, Extractor
from caem_jax.encoders.queries import EncodedQuery, require_sentences
from caem_jax.errors import CaemError, argument
from caem_jax.inference.moments import Curve
from caem_jax.readers.features import unit_rows
from caem_jax.search import NO_LEVEL, NO_TEXT, ONLY_SAID
from caem_jax.search.index.ready import ReadyVideos
from caem_jax.search.index.store import IndexStore
from caem_jax.search.query.matches import Match, Searcher
from caem_jax.search.query.pictures import PictureSearch
from caem_jax.search.query.query import Example, SearchOptions, sources
from caem_jax.search.query.speech import SpeechSearch, quoted_phrases

if TYPE_CHECKING:
    from caem_jax.inference.grounder import Grounder


class Queries:
    """Answers queries about the videos that are ready. `VideoLibrary` documents the methods of the same names."""

    def __init__(self, store: IndexStore, extractor: Extractor, ready: ReadyVideos, speech: SpeechSearch) -> None:
        self._extractor = extractor
        self._ready = ready
        self._pictures = PictureSearch(store, extractor)
        self._speech = speech
        self._rate = extractor.description["rows_per_second"]

    def search(
        self,
        queries: Sequence[str | Example],
        options: SearchOptions,
        in_: str | None,
        model: "Grounder | None",
        **narrowing: Any,
    ) -> list[list[Match]]:
        sentences = queries if isinstance(queries, str) else [q for q in queries if not isinstance(q, Example)]
        require_sentences(sentences)
        if in_ == "speech" and len(sentences) < len(queries):
            raise CaemError("A picture cannot be looked for in speech. Search the picture, or give a sentence.")
        if options.all and in_ != "speech":
            self.require_level()
        searcher = Searcher(self._pictures, self._speech, self._ready.narrowed(**narrowing), model, options)
        return searcher.search(queries, sources(in_))

    def picture(self, image: files.PathLike | bytes, name: str = "The picture") -> Example:
        return Example(unit_rows(self._extractor.picture_row(image, name)[None])[0])

    def moment(self, video: str, start: float, end: float) -> Example:
        mean = unit_rows(self._rows_within(video, start, end)[1]).mean(axis=0)
        return Example(unit_rows(mean[None])[0], (self._ready.find(video).video.id, start, end))

    def require_level(self) -> None:
        if not self._pictures.has_level:
            raise CaemError(f"{NO_LEVEL} Leave out {argument('all')}, or use the default encoder.")

    def remarks(self, query: str | Example, in_: str | None = None, **narrowing: Any) -> list[str]:
        if isinstance(query, Example):
            return []
        searches_speech = in_ == "speech" or (not in_ and self._speech.has_text(self._ready.narrowed(**narrowing)))
        return self.speech_remarks(query, in_, **narrowing) if searches_speech else self._pictures.remarks(query)

    def speech_remarks(self, query: str, in_: str | None, **narrowing: Any) -> list[str]:
        """The picture's remarks are also given as warnings, and these are not."""
        videos = self._ready.narrowed(**narrowing)
        if not self._speech.has_text(videos):
            return [NO_TEXT] if in_ == "speech" else []
        is_unsaid = quoted_phrases(query) and not in_ and not self._speech.is_said(query, videos)
        return [remark for remark in (ONLY_SAID if is_unsaid else None, self._speech.failure) if remark]

    def curve(
        self, query: str | Example, video: str, in_: str | None = None
    ) -> tuple[Float[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
        ready = self._ready.find(video)
        count = len(ready.content.rows) if ready.video.has_picture else math.ceil(ready.video.duration * self._rate)
        times = np.minimum((np.arange(count) + 0.5) / self._rate, ready.video.duration)
        scores = np.zeros(len(times))
        if "picture" in sources(in_) and ready.video.has_picture:
            encoded = self._encoded(query)
            scale = self._pictures.scale(query, encoded, self._ready.distinct())
            scores = scale.score(Curve.of(ready.content.rows, encoded, 1 / self._rate, scale=scale).by_row())
        is_said = isinstance(query, str) and in_ != "picture"
        said = self._speech.curve(str(query), ready, self._ready.all()) if is_said else None
        if said is not None:
            at_times = said[np.minimum(times * SPEECH_RATE, len(said) - 1).astype(int)]
            scores *= not quoted_phrases(str(query))
            scores = np.maximum(scores, at_times)
        return times, scores

    def peak(self, query: str | Example, match: Match) -> float:
        if match.source == "speech":
            return (match.start + match.end) / 2
        first, inside = self._rows_within(match.video, match.start, match.end)
        seconds = (first + int((unit_rows(inside) @ self._encoded(query).direction).argmax()) + 0.5) / self._rate
        return min(max(seconds, match.start), match.end)

    def _encoded(self, query: str | Example) -> EncodedQuery:
        if not isinstance(query, Example):
            require_sentences([query])
        return self._pictures.encode([query])[0]

    def _rows_within(self, video: str, start: float, end: float) -> tuple[int, Float[np.ndarray, "rows width"]]:
        """With the number of the first. There is at least one."""
        rows = self._ready.rows(video)
        first = min(max(int(start * self._rate), 0), len(rows) - 1)
        return first, rows[first : max(math.ceil(end * self._rate), first + 1)]
