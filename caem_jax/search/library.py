"""VideoLibrary: a folder of videos that can be searched with a sentence."""

import dataclasses
import functools
import logging
import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.encoders.extractor import same_rows
from caem_jax.encoders.loading import text_tower
from caem_jax.encoders.protocols import GENERIC_SENTENCES, Directions, warn_of_cut
from caem_jax.errors import CaemError, quoted
from caem_jax.inference.moments import Curve, Hint
from caem_jax.inference.presence import Scale
from caem_jax.inference.ranking import require_sentences
from caem_jax.readers.features import unit_rows
from caem_jax.search import NO_LEVEL, UNKNOWN_WORDS, filling, location, ranking, with_model
from caem_jax.search.encoding import Encoder
from caem_jax.search.extraction import add_video, new_feature_file, video_ids
from caem_jax.search.indexing import Indexer, Progress, Update
from caem_jax.search.store import IndexedVideo, ReadyVideo, ReadyVideos
from caem_jax.search.video_files import refuse_inside, videos_folder, videos_under
from caem_jax.video import cut, decode

if TYPE_CHECKING:
    from caem_jax.inference.grounder import Grounder

logger = logging.getLogger(__name__)

PREVIEW_HEIGHT = 720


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
    """

    video: str
    start: float
    end: float
    score: float
    video_id: str
    confident: bool | None = None
    copies: tuple[str, ...] = ()


class VideoLibrary:
    """The videos under a folder, with their index. The folder is only ever read.

    Every method may be called from any thread. While `update` runs, here or in another process, the other methods
    see the videos that have rows. A `video` argument is an indexed video's id or relative path; nothing else is
    ever opened. Call `update` before the first `search`.

    Args:
        folder: The videos, in any depth of subfolders.
        encoder: A CLIP, SigLIP or SigLIP 2 model, as a hub name or a folder. It is downloaded here, if need be.
            The default is that of `model`, else that of an existing `index`, else SigLIP 2.
        fps: Rows a second, with its default chosen in the same way. It is 1 for a new index.
        index: The index's folder. The default lies in the user's cache folder.
        model: As in `use_model`.
        skip_still: Whether a frame that has not changed takes the row of the one before. The default is no.
        dtype: "float32" or "bfloat16", for encoding frames. The default is bfloat16 where the hardware has it.

    Attributes:
        folder: The folder's absolute path.
        index: The index's absolute path.
        extractor: The "model", "revision" and "rows_per_second" of the rows.
        model: The `Grounder` that searches, or None for zero-shot.
        progress: The latest `Progress` of this object's `update`.

    Example:
        library = caem_jax.VideoLibrary("videos")
        library.update()
        print(library.search("a car turns left")[0])
    """

    def __init__(
        self,
        folder: files.PathLike,
        *,
        encoder: str | None = None,
        fps: float | None = None,
        index: files.PathLike | None = None,
        model: "files.PathLike | Grounder | None" = None,
        skip_still: bool | None = None,
        dtype: str | None = None,
    ) -> None:
        self.folder = videos_folder(folder)
        if index is not None:
            refuse_inside(self.folder, index, "--index")
        grounder = _as_grounder(model)
        self._store, self._extractor = location.open_index(
            None if index is None else files.absolute(index),
            encoder,
            fps,
            skip_still,
            needed=grounder.saved.features["extractor"] if grounder else None,
            dtype=dtype,
        )
        self.index, self.extractor, self.progress = self._store.place, self._extractor.description, Progress()
        self._root, self._rate = os.fspath(self.folder), self.extractor["rows_per_second"]
        self._text = text_tower(self._extractor.pretrained)
        self._direction = functools.lru_cache(maxsize=256)(lambda query: self._vectors([query])[0])
        self._ready = ReadyVideos(self.folder, self._store)
        self.model: Grounder | None = None
        self.use_model(grounder)

    def use_model(self, model: "files.PathLike | Grounder | None") -> None:
        """Chooses what searches from now on: a run folder, a model folder or a `Grounder`, or None for zero-shot.

        The model must have been trained on rows like this index's, as `write_features` and `caem extract` give them.
        """
        grounder = _as_grounder(model)
        if grounder and not same_rows(needed := grounder.saved.features["extractor"], self.extractor):
            raise CaemError(
                f"This model was trained on rows of {location.describe(needed)}, and the index holds those of "
                f"{location.describe(self.extractor)}. Leave out --encoder, --fps and --index, or give another model."
            )
        self.model = grounder

    def update(
        self,
        on_progress: Callable[[Progress], object] = lambda _: None,
        stop: threading.Event | None = None,
        *,
        quick: bool = False,
        shared: bool = False,
    ) -> Update:
        """Encodes the files that are new or changed, and forgets those that have gone. It can take hours.

        A broken video is skipped, and not tried again until it changes. If the folder is being indexed already, this
        returns at once with `busy` set.

        Args:
            on_progress: Called on this thread after every few frames.
            stop: Once it is set, the update ends within a few frames. The next goes on from there.
            quick: Makes only the first pass, of about one frame in 8 seconds, after which every video can be searched.
            shared: Whether every process of a JAX cluster makes this call, and encodes a share of the videos.
        """

        def report(progress: Progress) -> None:
            self.progress = progress
            on_progress(progress)

        stop = stop or threading.Event()
        return Indexer(self._root, self._store, self._extractor, report, stop, quick, shared=shared).run(wait=shared)

    def coverage(self) -> filling.Coverage:
        """How many `videos` a search sees now, how many are `waiting`, and the share of frames that is `encoded`."""
        ready = self._ready.all()
        settled = {path for path, entry in self._store.entries(self._root).items() if entry.problem}
        waiting = set(videos_under(self.folder)) - settled - {video.video.path for video in ready}
        return filling.Coverage(len(ready), len(waiting), self.encoded_share())

    def encoded_share(self) -> float:
        return filling.encoded_share(self._ready.distinct())

    def fill_in(self, matches: Sequence[Match]) -> bool:
        """After a quick update, encodes the frames around the ends of the five best of these matches.

        It returns whether any were missing, in which case the search is worth repeating.
        """
        moments = [(self._ready.find(match.video), match.start, match.end) for match in matches[: filling.LEADING]]
        missing = filling.missing_at_ends(moments, self._rate)
        if missing:
            Encoder(self._store, self._extractor, self._store.is_final).run_ahead(missing)
            self._store.announce_change()
        return bool(missing)

    def videos(self) -> list[IndexedVideo]:
        """The videos that are ready, in the order of their paths."""
        return [ready.video for ready in self._ready.all()]

    def video(self, video: str) -> IndexedVideo:
        """The indexed video with this id or relative path."""
        return self._ready.find(video).video

    def file(self, video: str) -> files.Path:
        """The video's own file. One that has gone or changed since it was indexed is a `CaemError`."""
        ready = self._ready.find(video)
        if not ready.is_there():
            raise CaemError(f"{ready.video.path} has gone or changed since it was indexed. Index again.")
        return self.folder / ready.video.path

    def search(
        self,
        query: str,
        top_k: int = 10,
        *,
        per_video: int | None = None,
        length: float | None = None,
        all: bool = False,
    ) -> list[Match]:
        """The best moments in the videos that are ready, best first. No two overlap.

        Args:
            query: A sentence that describes the moment.
            top_k: How many moments to give at most.
            per_video: How many of them one video may have. The default is up to 3, or more if the other videos
                have no match to offer.
            length: A hint: the seconds that such a moment typically lasts.
            all: Gives every confident moment and no other, whatever `top_k` and `per_video` are.
        """
        return self.search_many([query], top_k, per_video=per_video, length=length, all=all)[0]

    def search_many(
        self,
        queries: Sequence[str],
        top_k: int = 10,
        *,
        per_video: int | None = None,
        length: float | None = None,
        all: bool = False,
    ) -> list[list[Match]]:
        """As `search`, for each of several queries."""
        require_sentences(queries)
        if top_k < 1 or (per_video is not None and per_video < 1) or not (length is None or 0 < length < math.inf):
            raise CaemError("Give a top_k and a per_video of 1 or more, and a length above 0 seconds.")
        if all:
            self.require_level()
        ready = self._ready.distinct()
        contents = [video.content for video in ready]
        paths = functools.cache(lambda number: [copy.video.path for copy in self._ready.copies(ready[number])])
        model = self.model
        answers = []
        vectors = [self._direction(queries[0])] if len(queries) == 1 else list(self._vectors(queries))
        for query, direction in zip(queries, vectors, strict=True):
            scale = self._scale(query, direction, ready)
            scan = ranking.Scan(contents, direction, self._rate, scale, Hint(length), lambda n: bool(paths(n)))
            wanted = max(2 * top_k, with_model.FEWEST_CANDIDATES) if model else top_k
            spans = scan.matches() if all else scan.best(wanted, per_video)
            if model:
                trained = with_model.ask_model(model, query, contents, spans, self._rate)
                spans = with_model.combined(trained, spans, scale)
                if all:
                    spans = [span for span in spans if scale.is_confident(span.score)]
                else:
                    spans = ranking.shortlist(spans, top_k, per_video, len(ready), scale)
            matches = []
            for number, start, end, score in spans:
                path, *copies = paths(number)
                is_confident = scale.is_confident(score)
                matches.append(Match(path, start, end, score, ready[number].video.id, is_confident, tuple(copies)))
            answers.append(matches)
        return answers

    def require_level(self) -> None:
        """Raises a `CaemError` if this encoder cannot tell a match from what is only the closest."""
        if self._text.match_level is None:
            raise CaemError(f"{NO_LEVEL} Leave out --all, or use the default encoder.")

    def remarks(self, query: str) -> list[str]:
        """What the user should know about how the encoder reads the query."""
        remarks = []
        if self._text.too_long([query]):
            remarks.append("The sentence is longer than the encoder reads, so its end was ignored. Shorten it.")
        if self._has_unknown_words(query):
            remarks.append(UNKNOWN_WORDS)
        return remarks

    def curve(self, query: str, video: str) -> tuple[Float[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
        """The time of each row, and its zero-shot score for the query, on the scale of `Match.score`."""
        require_sentences([query])
        direction = self._direction(query)
        similarity = Curve.of(self.rows(video), direction, 1 / self._rate).by_row()
        scores = self._scale(query, direction, self._ready.distinct()).score(similarity)
        return np.minimum((np.arange(len(scores)) + 0.5) / self._rate, self.video(video).duration), scores

    def peak(self, query: str, match: Match) -> float:
        """The time in a match whose frame fits the query best, as for a thumbnail."""
        rows = self.rows(match.video)
        first = min(int(match.start * self._rate), len(rows) - 1)
        inside = rows[first : max(math.ceil(match.end * self._rate), first + 1)]
        seconds = (first + int((unit_rows(inside) @ self._direction(query)).argmax()) + 0.5) / self._rate
        return min(max(seconds, match.start), match.end)

    def rows(self, video: str) -> Float[np.ndarray, "rows width"]:
        """The video's feature rows, as `caem extract` gives them. They are read-only."""
        return self._ready.find(video).content.rows

    def thumbnail(self, video: str, seconds: float, height: int = 180) -> bytes:
        """The frame on screen at that time, as a JPEG."""
        return decode.thumbnail(self.file(video), seconds, height)

    def write_clip(self, video: str, start: float, end: float, output: files.PathLike) -> None:
        """Writes those seconds as an MP4 file that plays anywhere, with sound, cut at the frame."""
        refuse_inside(self.folder, output, "clip")
        cut.write_clip(self.file(video), output, start, end)

    def preview(self, video: str) -> files.Path:
        """A file that browsers play, with the same times: the video itself, or else an MP4 copy kept in the index.

        The first call for such a video encodes all of it, which can take minutes. Other callers wait for that one.
        A copy goes a week after it was last asked for, or sooner if the copies take more than 5 GB together.
        """
        source = self.file(video)
        if cut.plays_in_browsers(source):
            return source
        copy = self._store.preview_file(self._ready.find(video).checksum)
        with files.locked(copy.with_name(f".{copy.name}.lock")):
            if not copy.exists():
                cut.write_clip(source, copy, max_height=PREVIEW_HEIGHT)
            # Many drives keep no times of access by themselves. The date stays, since browsers cache by it.
            os.utime(copy, ns=(time.time_ns(), os.stat(copy).st_mtime_ns))
        files.make_private(copy)
        self._store.prune_previews()
        return copy

    def write_features(self, output: files.PathLike, videos: Iterable[str] | None = None) -> None:
        """Writes the rows of these videos, or of all that are ready, as the HDF5 file that `caem extract` would.

        It replaces `output`. Labels name a video by its relative path, and a model trained on it suits `use_model`.
        Videos that have had only the first pass are completed first.
        """
        refuse_inside(self.folder, output, "feature file")
        paths = [video.path for video in (self.videos() if videos is None else map(self.video, videos))]
        names = video_ids(paths)
        jobs = [filling.job_of(video) for video in map(self._ready.find, paths) if video.content.draft]
        for job, _, is_over in Encoder(self._store, self._extractor, self._store.is_final).run(jobs, quick=False):
            if job.error:
                raise job.error
            if is_over:
                self._store.adopt_draft(job.checksum)
        with files.atomic_local_file(output) as partial, new_feature_file(partial, self.extractor) as file:
            for name, path in names.items():
                ready = self._ready.find(path)
                add_video(file, name, (ready.content.rows, ready.video.duration), ready.file, ready.checksum)

    def _scale(self, query: str, direction: Float[np.ndarray, " width"], ready: Sequence[ReadyVideo]) -> Scale:
        scale = Scale.of(self._text, query, sum(video.content.duration for video in ready))
        return scale if scale.is_measured else ranking.usual_scale([video.content.mean for video in ready], direction)

    def _has_unknown_words(self, query: str) -> bool:
        return self._text.match_level is not None and not self._text.knows_words(query)

    def _vectors(self, queries: Sequence[str]) -> Float[np.ndarray, "queries width"]:
        warn_of_cut(self._text.too_long, queries)
        for query in filter(self._has_unknown_words, queries):
            warnings.warn(f"{quoted(query)}: {UNKNOWN_WORDS}", stacklevel=3)
        return self._directions.encode(queries).sentence

    @functools.cached_property
    def _directions(self) -> Directions:
        """Its generic vector is kept in the index, since that takes longer to compute than a whole search."""
        directions = Directions(self._text)
        name = f"generic {files.digest(GENERIC_SENTENCES)}"
        if kept := self._store.note(name):
            directions.generic_vector = np.frombuffer(kept, "<f4")
        else:
            self._store.keep_note(name, directions.generic_vector.astype("<f4").tobytes())
        return directions


def _as_grounder(model: "files.PathLike | Grounder | None") -> "Grounder | None":
    if isinstance(model, str | os.PathLike):
        from caem_jax.inference.grounder import Grounder

        model = Grounder.load(model)
    if model is not None and model.saved.features.get("extractor") is None:
        raise CaemError(
            f"This model was trained on {model.saved.features['name']}, which `caem extract` did not make, so videos "
            "cannot be encoded alike. Train on the output of `caem extract`, or search without a model."
        )
    return model
