"""One list of matches from the picture and from speech."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from caem_jax.encoders.extractor import SPEECH_KIND
from caem_jax.encoders.queries import EncodedQuery
from caem_jax.inference.moments import MatchScale
from caem_jax.search.index.ready import ReadyVideo
from caem_jax.search.query import ranking
from caem_jax.search.query.pictures import PictureSearch
from caem_jax.search.query.query import Example, SearchOptions
from caem_jax.search.query.ranking import ScoredSpan
from caem_jax.search.query.speech import SpeechHit, SpeechSearch, quoted_phrases

if TYPE_CHECKING:
    from caem_jax.inference.grounder import Grounder


@dataclasses.dataclass(frozen=True)
class Match:
    """A moment that a search found.

    Attributes:
        video: The video's path, relative to the folder.
        start: When it starts, in seconds as a player shows them.
        end: When it ends.
        score: From 0 to 1, and comparable between videos. It is not a probability.
        video_id: As `IndexedVideo.id`.
        confident: True for a match, which scores 0.5 or more, and False for a moment that is only the closest.
            It is None with an encoder whose level for a match is not known.
        copies: The paths of other files with the very same content.
        source: "picture" or "speech".
        text: For speech, the words that are said.
        track: For speech, the name of the subtitles or the transcript that they are from.
        unseen: The query's words that the picture does not bear out, where it matches the rest. It is then no match.
    """

    video: str
    start: float
    end: float
    score: float
    video_id: str
    confident: bool | None = None
    copies: tuple[str, ...] = ()
    source: str = "picture"
    text: str | None = None
    track: str | None = None
    unseen: tuple[str, ...] = ()


def is_of_speech(model: "Grounder | None") -> bool:
    return model is not None and model.saved.features["extractor"]["kind"] == SPEECH_KIND


class Searcher:
    """Searches these videos, with a model for the source that it was trained on."""

    def __init__(
        self,
        pictures: PictureSearch,
        speech: SpeechSearch,
        videos: Sequence[ReadyVideo],
        model: "Grounder | None",
        options: SearchOptions,
    ) -> None:
        self._pictures = pictures
        self._speech = speech
        self._options = options
        self._picture_model = None if is_of_speech(model) else model
        self._speech_model = model if is_of_speech(model) else None
        copies = collections.defaultdict(list)
        for video in videos:
            copies[video.checksum].append(video)
        self._copies = list(copies.values())
        self._distinct = [own[0] for own in self._copies]
        self._numbers = {checksum: number for number, checksum in enumerate(copies)}
        self._videos = videos  # A copy may have subtitles that the others lack.
        self._paths = functools.cache(lambda n: [copy.video.path for copy in self._copies[n] if copy.is_there()])

    def search(self, queries: Sequence[str | Example], sources: Sequence[str]) -> list[list[Match]]:
        searches_speech = "speech" in sources and self._speech.has_text(self._videos)
        # A phrase in quotation marks must be said. Where nothing is said, it is part of a description.
        is_seen = [
            "picture" in sources and not (searches_speech and isinstance(query, str) and quoted_phrases(query))
            for query in queries
        ]
        seen = [query for query, looks in zip(queries, is_seen, strict=True) if looks]
        encoded = iter(self._pictures.encode(seen))
        if not searches_speech:  # A name that the picture's encoder does not know may well be said.
            self._pictures.warn_of([query for query in seen if isinstance(query, str)])
        return [
            self._matches(query, next(encoded) if looks else None, searches_speech)
            for query, looks in zip(queries, is_seen, strict=True)
        ]

    def _matches(self, query: str | Example, encoded: EncodedQuery | None, searches_speech: bool) -> list[Match]:
        spans: list[ScoredSpan] = []
        scale = MatchScale(is_measured=True)
        if encoded is not None:
            spans, scale = self._pictures.search(
                query, encoded, self._distinct, self._options, lambda n: bool(self._paths(n)), self._picture_model
            )
        hits = self._speech_hits(query) if searches_speech and isinstance(query, str) else {}
        if not hits:
            return [self._match(span, scale) for span in spans]
        listed = self._options.listed(
            [*ranking.drop_overlapping(hits), *spans], len(self._distinct), MatchScale(is_measured=True)
        )
        words = self._speech.words([hits[span] for span in listed if span in hits])
        matches = []
        for span in listed:
            if span in hits:
                match = self._match(span, MatchScale(is_measured=hits[span].has_level))
                said = hits[span]
                track = self._names(said.span.video).get(said.track)
                matches.append(dataclasses.replace(match, source="speech", text=words[said], track=track))
            else:
                matches.append(self._match(span, scale))
        return matches

    def _names(self, number: int) -> dict[str, str]:
        return {track: name for name, track in self._speech.tracks_of(self._videos[number]).items()}

    def _speech_hits(self, query: str) -> dict[ScoredSpan, SpeechHit]:
        found = {}
        for hit in self._speech.search(query, self._videos, self._options, self._speech_model):
            number, start, end, score, _ = hit.span
            video = self._videos[number]
            number = self._numbers[video.checksum]
            if start < video.video.duration and self._paths(number):
                found[ScoredSpan(number, start, min(end, video.video.duration), score)] = hit
        return found

    def _match(self, span: ScoredSpan, scale: MatchScale) -> Match:
        path, *copies = self._paths(span.video)
        video_id = self._distinct[span.video].video.id
        confident = scale.is_confident(span.score)
        return Match(path, span.start, span.end, span.score, video_id, confident, tuple(copies), unseen=span.unseen)
