"""Searches what is said: by meaning, in rows of the tracks' passages, and by exact words."""

import bisect
import collections
import itertools
import math
import re
import threading
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.encoders.extractor import SPEECH_PAUSE, SPEECH_RATE, SpeechExtractor
from caem_jax.encoders.pretrained import DEFAULT_SPEECH_ENCODER
from caem_jax.encoders.queries import EncodedQuery, QueryReader
from caem_jax.errors import CaemError
from caem_jax.inference.moments import CONFIDENT, Curve, MatchScale
from caem_jax.readers.cues import Cue
from caem_jax.readers.features import unit_rows
from caem_jax.search.index import records
from caem_jax.search.index.catalogue import SPEECH_ENCODER
from caem_jax.search.index.coverage import job_of
from caem_jax.search.index.progress import Progress, ProgressMeter
from caem_jax.search.index.ready import ReadyVideo
from caem_jax.search.index.store import FileEntry, IndexStore, StoredRows
from caem_jax.search.query.query import QueryEncoder, SearchOptions, moments
from caem_jax.search.query.ranking import ScoredSpan
from caem_jax.search.speech.tracks import FileText, Tracks

if TYPE_CHECKING:
    from caem_jax.inference.grounder import Grounder

ENCODED_TRACKS = 3  # of a video. A film may have thirty languages, and the others are searched by their words alone.
_FEWEST_TRACKS = 50  # in which exact words are looked up
_QUOTED = re.compile('["“„«]([^"“”„«»]*\\w[^"“”„«»]*)["”“»]')
_SPREAD = 8.0  # Unrelated talk lies about so many times further below its level than an unrelated picture.
_TELLING = 0.9  # the least score of exact words, but for one or two plain ones, which may be said in passing


class _SemanticIndex(NamedTuple):
    extractor: SpeechExtractor
    store: IndexStore  # of rows by track, in a folder of the index
    sentences: QueryEncoder


class _Scale(MatchScale):
    """Sentences' similarities lie further apart than the picture's, so short of a match a score falls more slowly."""

    def score(self, similarity: Float[np.ndarray, "*shape"] | float) -> Float[np.ndarray, "*shape"]:
        lead = np.asarray(similarity, np.float64) - self.level
        return super().score(self.level + np.where(lead < 0, lead / _SPREAD, lead))


class SpeechHit(NamedTuple):
    """A moment that was found in one track of timed text."""

    span: ScoredSpan  # Its video's number is among those that were searched.
    track: str
    has_level: bool  # whether its score tells a match, as that of exact words always does


def quoted_phrases(query: str) -> list[str]:
    return _QUOTED.findall(query)


def names_and_numbers(query: str) -> tuple[list[str], float]:
    """Words of three signs or more with a digit, or with a capital that does not merely open the sentence.

    With them comes their share among all words of that length.
    """
    words = query.split()
    names = [word for word in words[1:] or words if word[0].isupper()]
    long = [word for word in words if len(re.findall(r"\w", word)) >= 3]
    telling = [word for word in long if word in names or re.search(r"\d", word)]
    # "Angela" before "Merkel" is a part of the name, though it need not be said.
    has_first_name = len(words) > 1 and long[:2] == words[:2] and words[0][0].isupper() and words[1] in names
    return telling, min((len(telling) + has_first_name) / max(len(long), 1), 1)


class SpeechSearch:
    """Encodes and searches the timed text of one folder. Its encoder is opened only once there is text."""

    def __init__(self, store: IndexStore, folder: str, encoder: str | None, revision: str | None = None) -> None:
        self.tracks = Tracks(store, folder)
        self._reason: str | None = None
        self._store = store
        self._folder = folder
        self._given = encoder
        self._revision = revision
        self._opened: _SemanticIndex | None = None
        self._opening = threading.Lock()
        self._contents: tuple[object, dict[str, StoredRows]] = (object(), {})

    def meaning(self) -> _SemanticIndex | None:
        with self._opening:
            if self._opened is None and self._reason is None:
                try:
                    self._opened = self._open()
                except CaemError as error:
                    self._reason = str(error)
            return self._opened

    def required(self) -> _SemanticIndex:
        if meaning := self.meaning():
            return meaning
        raise CaemError(self._reason)

    @property
    def failure(self) -> str | None:
        """What to tell if the encoder could not be opened."""
        return self._reason and f"Speech is searched by its exact words alone, without its encoder. {self._reason}"

    def _open(self) -> _SemanticIndex:
        """A hub model stays at the commit that the index has used, which also spares the network."""
        last = records.read(self._store.place / SPEECH_ENCODER) or {}
        name = self._given or last.get("model", DEFAULT_SPEECH_ENCODER)
        is_pinned = name == last.get("model") and not files.absolute(name).is_dir()
        extractor = SpeechExtractor(name, self._revision or (last["revision"] if is_pinned else None))
        if extractor.tower.description != last:
            records.write(self._store.place / SPEECH_ENCODER, extractor.tower.description)
        place = self._store.place / "speech" / files.digest(extractor.description | {"model": ""})
        place.mkdir(parents=True, exist_ok=True)
        store = IndexStore(place, extractor.tower.width, SPEECH_RATE)
        return _SemanticIndex(extractor, store, QueryEncoder(QueryReader(extractor.tower), store))

    def tracks_of(self, video: ReadyVideo, videos: Sequence[ReadyVideo] = ()) -> dict[str, str]:
        """By their names: its own, and then those of its copies among `videos`."""
        texts = self.tracks.by_path()
        names: dict[str, str] = {}
        for copy in (each for each in (video, *videos) if each.checksum == video.checksum):
            names |= _tracks_in(texts, copy)
        return names

    def cues(self, video: ReadyVideo, videos: Sequence[ReadyVideo], name: str | None) -> list[Cue]:
        """Of the track with that name, or else of the first."""
        tracks = self.tracks_of(video, videos)
        return self.tracks.cues(tracks.get(name or "") or next(iter(tracks.values()), ""))[0]

    def has_text(self, videos: Sequence[ReadyVideo]) -> bool:
        return bool(self._owners(videos))

    def encode(
        self, videos: Sequence[ReadyVideo], on_progress: Callable[[Progress], object], stop: threading.Event
    ) -> None:
        """Makes the rows that these videos' tracks lack, and forgets the text that has gone."""
        self.tracks.prune()
        self._reason = None
        owners = self._owners(videos, ENCODED_TRACKS)
        meaning = self.meaning() if owners else self._opened
        if meaning is None:
            return
        held = meaning.store.contents(owners, check_again=True, drafts=False)
        lacking = {track: videos[numbers[0]] for track, numbers in owners.items() if track not in held}
        jobs = {track: job_of(video) for track, video in lacking.items()}
        meter = ProgressMeter([*jobs.values()], on_progress if jobs else lambda _: None, {}, "text")
        for track, job in jobs.items():
            if stop.is_set():
                break
            cues, duration = self.tracks.cues(track)
            meaning.store.add(track, [meaning.extractor.rows(cues, duration)], duration)
            meter.advance(job, job.seconds, True)
        in_use = {track for text in self.tracks.by_path().values() for track in text.tracks.values()}
        listed = meaning.store.entries(self._folder).keys()
        meaning.store.record(self._folder, {track: FileEntry("", track, None) for track in in_use - listed})
        meaning.store.forget(self._folder, listed - in_use)
        meaning.store.forget("", in_use - listed)  # Format 3 listed the tracks of all folders there.
        meaning.store.prune()

    def _owners(self, videos: Sequence[ReadyVideo], most: int | None = None) -> dict[str, list[int]]:
        """The numbers of each track's videos."""
        texts = self.tracks.by_path()
        owners: dict[str, list[int]] = {}
        for number, video in enumerate(videos):
            for track in [*_tracks_in(texts, video).values()][:most]:
                owners.setdefault(track, []).append(number)
        return owners

    def _rows_by_track(self, meaning: _SemanticIndex) -> dict[str, StoredRows]:
        version = (self._store.version(), meaning.store.version())
        if version != self._contents[0]:
            texts = self.tracks.by_path().values()
            tracks = (track for text in texts for track in [*text.tracks.values()][:ENCODED_TRACKS])
            self._contents = (version, meaning.store.contents(tracks, drafts=False))
        return self._contents[1]

    def encoded_count(self) -> int:
        return len(self._rows_by_track(self._opened)) if self._opened else 0

    def content(self, video: ReadyVideo) -> StoredRows | None:
        """The rows of the video's first track, if it has one and the encoder is there."""
        tracks = list(self._owners([video]))
        meaning = self.meaning() if tracks else None
        return self._rows_by_track(meaning).get(tracks[0]) if meaning else None

    def curve(self, query: str, video: ReadyVideo, videos: Sequence[ReadyVideo]) -> Float[np.ndarray, " rows"] | None:
        """The score of each second in the best of its tracks, on the scale of a search among `videos`."""
        tracks = list(self.tracks_of(video, videos).values())
        meaning = self.meaning() if tracks else None
        if meaning is None:
            return None
        contents = self._rows_by_track(meaning)
        encoded = meaning.sentences.one(_QUOTED.sub(r"\1", query))
        scale = self._scale(videos, self._owners(videos))
        scores = np.zeros(max(round(video.video.duration * SPEECH_RATE), 1))
        for content in () if quoted_phrases(query) else filter(None, map(contents.get, tracks)):
            own = scale.score(Curve.of(content.rows, encoded, 1 / SPEECH_RATE).by_row())[: len(scores)]
            scores[: len(own)] = np.maximum(scores[: len(own)], own)
        for hit in self._exact(query, tracks, None, contents, encoded, scale):
            _, start, end, score, _ = hit.span
            said = scores[int(start * SPEECH_RATE) : math.ceil(end * SPEECH_RATE)]
            np.maximum(said, score, out=said)
        return scores

    def _scale(self, videos: Sequence[ReadyVideo], owners: dict[str, list[int]]) -> MatchScale:
        seconds = sum(videos[number].video.duration for number in {numbers[0] for numbers in owners.values()})
        is_default = self._opened is not None and self._opened.extractor.is_default
        return _Scale.of_speech(seconds, is_default)

    def is_said(self, query: str, videos: Sequence[ReadyVideo]) -> bool:
        """Whether its phrases in quotation marks are."""
        return bool(self.tracks.occurrences(quoted_phrases(query), self._owners(videos), 1))

    def search(
        self, query: str, videos: Sequence[ReadyVideo], options: SearchOptions, model: "Grounder | None"
    ) -> list[SpeechHit]:
        """Moments that may overlap, in no order. With a phrase in quotation marks, only those in which it is said."""
        owners = self._owners(videos)
        meaning = self.meaning() if owners else None
        contents = self._rows_by_track(meaning) if meaning else {}
        encoded = meaning.sentences.one(_QUOTED.sub(r"\1", query)) if meaning else None
        scale = self._scale(videos, owners)
        most = None if options.all else max(_FEWEST_TRACKS, 2 * options.top_k)
        found = self._exact(query, owners, most, contents, encoded, scale)
        if not quoted_phrases(query) and encoded is not None:
            tracks = [track for track in owners if track in contents]

            def is_there(number: int) -> bool:
                return any(videos[owner].is_there() for owner in owners[tracks[number]])

            rows = [contents[track] for track in tracks]
            trained = (model, query) if model else None
            spans = moments(rows, encoded, SPEECH_RATE, scale, options, is_there, trained)
            found += [SpeechHit(span, tracks[span.video], scale.is_measured) for span in spans]
        return [each._replace(span=each.span._replace(video=owner)) for each in found for owner in owners[each.track]]

    def _exact(
        self,
        query: str,
        tracks: Container[str],
        most: int | None,
        contents: dict[str, StoredRows],
        encoded: EncodedQuery | None,
        scale: MatchScale,
    ) -> list[SpeechHit]:
        """Exact words are a match whatever they mean, and their meaning ranks them above their floor.

        The query's names and numbers alone count for as much of that as they make up the query.
        """
        phrases = quoted_phrases(query)
        telling, share = names_and_numbers(query)
        floor = _TELLING if phrases or telling or len(query.split()) > 2 else CONFIDENT
        found = []
        for together, weight in [(phrases, 1.0)] if phrases else [([query], 1.0), (telling, share)]:
            for track, places in self.tracks.occurrences(together, tracks, most).items():
                scores = weight * (floor + (1 - floor) * _meaning_at(places, contents.get(track), encoded, scale))
                for place, score in zip(places, scores.tolist(), strict=True):
                    found.append(SpeechHit(ScoredSpan(0, *place, score), track, True))
        return found

    def words(self, found: Sequence[SpeechHit]) -> dict[SpeechHit, str]:
        """What is said in each."""
        by_track = collections.defaultdict(list)
        for hit in found:
            by_track[hit.track].append(hit)
        words = {}
        for track, own in by_track.items():
            cues, _ = self.tracks.cues(track)
            starts = [cue.start for cue in cues]
            reached = list(itertools.accumulate((cue.end + SPEECH_PAUSE for cue in cues), max))
            for hit in own:
                _, start, end, *_ = hit.span
                around = cues[bisect.bisect(reached, start) : bisect.bisect_left(starts, end)]
                near = [cue for cue in around if start < cue.end + SPEECH_PAUSE]
                inside = [cue for cue in near if min(cue.end, end) - max(cue.start, start) >= _least_overlap(cue)]
                words[hit] = " ".join(cue.text for cue in inside or near[-1:])
        return words


def _tracks_in(texts: dict[str, FileText], video: ReadyVideo) -> dict[str, str]:
    """Text that was read for a file's former content does not count."""
    text = texts.get(video.video.path)
    return text.tracks if text and text.stamp.startswith(video.checksum) else {}


def _least_overlap(cue: tuple[float, float, str]) -> float:
    """Rows are whole seconds, so a moment brushes its neighbours."""
    return min(0.6 / SPEECH_RATE, (cue[1] - cue[0]) / 2)


def _meaning_at(
    places: Sequence[tuple[float, float]], content: StoredRows | None, encoded: EncodedQuery | None, scale: MatchScale
) -> Float[np.ndarray, " places"]:
    if content is None or encoded is None:
        return np.zeros(len(places))
    rows = content.rows
    near = (rows[int(start * SPEECH_RATE) : int(end * SPEECH_RATE) + 1] for start, end in places)
    similarities = np.array([(unit_rows(own) @ encoded.direction).max(initial=-1) for own in near], float)
    return scale.score(similarities)
