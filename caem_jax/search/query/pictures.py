"""Searches the picture, for a sentence or for an example."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from caem_jax.encoders.extractor import Extractor
from caem_jax.encoders.queries import EncodedQuery, QueryReader, warn_of_cut
from caem_jax.errors import quoted
from caem_jax.inference.moments import MatchScale
from caem_jax.search import UNKNOWN_WORDS
from caem_jax.search.index.ready import ReadyVideo
from caem_jax.search.index.store import IndexStore
from caem_jax.search.query import ranking
from caem_jax.search.query.query import Example, QueryEncoder, SearchOptions, moments
from caem_jax.search.query.ranking import ScoredSpan

if TYPE_CHECKING:
    from caem_jax.inference.grounder import Grounder


class PictureSearch:
    """Searches the rows of frames, with the text tower of their encoder."""

    def __init__(self, store: IndexStore, extractor: Extractor) -> None:
        self._reader = QueryReader(extractor.text_encoder())
        self._sentences = QueryEncoder(self._reader, store)
        self._rate = extractor.description["rows_per_second"]

    @property
    def has_level(self) -> bool:
        return self._reader.encoder.match_level is not None

    def remarks(self, query: str) -> list[str]:
        remarks = []
        if self._reader.too_long([query]):
            remarks.append("The sentence is longer than the encoder reads, so its end was ignored. Shorten it.")
        if not self._reader.knows_words(query):
            remarks.append(UNKNOWN_WORDS)
        return remarks

    def warn_of(self, queries: Sequence[str]) -> None:
        warn_of_cut(self._reader.too_long, queries)
        for query in itertools.filterfalse(self._reader.knows_words, queries):
            warnings.warn(f"{quoted(query)}: {UNKNOWN_WORDS}", stacklevel=3)

    def encode(self, queries: Sequence[str | Example]) -> list[EncodedQuery]:
        sentences = [query for query in queries if isinstance(query, str)]
        encoded = iter(self._sentences.many(sentences) if sentences else ())
        return [next(encoded) if isinstance(query, str) else EncodedQuery(query.direction) for query in queries]

    def scale(self, query: str | Example, encoded: EncodedQuery, videos: Sequence[ReadyVideo]) -> MatchScale:
        videos = [video for video in videos if video.video.has_picture]
        if not self.has_level:
            return ranking.usual_scale([video.content.mean for video in videos], encoded.direction)
        if isinstance(query, Example):
            return MatchScale.of_example()
        return MatchScale.of(encoded, sum(video.content.duration for video in videos))

    def search(
        self,
        query: str | Example,
        encoded: EncodedQuery,
        videos: Sequence[ReadyVideo],
        options: SearchOptions,
        is_there: Callable[[int], bool],
        model: "Grounder | None",
    ) -> tuple[list[ScoredSpan], MatchScale]:
        if not all(video.video.has_picture for video in videos):
            seen = [number for number, video in enumerate(videos) if video.video.has_picture]
            spans, scale = self.search(
                query, encoded, [videos[n] for n in seen], options, lambda n: is_there(seen[n]), model
            )
            return [span._replace(video=seen[span.video]) for span in spans], scale
        scale = self.scale(query, encoded, videos)
        contents = [video.content for video in videos]
        if isinstance(query, str) or query.origin is None:
            trained = (model, query) if model and isinstance(query, str) else None
            return moments(contents, encoded, self._rate, scale, options, is_there, trained), scale
        video_id, start, end = query.origin
        # The example's own moment is found too, so there must be more to choose from.
        more = dataclasses.replace(
            options, top_k=2 * options.top_k + 1, per_video=options.per_video and options.per_video + 1
        )
        spans = moments(contents, encoded, self._rate, scale, more, is_there)
        others = [span for span in spans if videos[span.video].video.id != video_id or not span.overlaps(start, end)]
        return options.listed(others, len(videos), scale), scale
