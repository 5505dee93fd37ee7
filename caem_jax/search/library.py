"""VideoLibrary: a folder of videos that can be searched with a sentence."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import threading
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
from caem_jax.search import NO_LEVEL, UNKNOWN_WORDS, location, ranking, with_model
from caem_jax.search.extraction import add_video, new_feature_file, video_ids
from caem_jax.search.indexing import Indexer, Progress, Update
from caem_jax.search.store import DamagedIndex, IndexedVideo, ReadyVideo, ReadyVideos
from caem_jax.search.video_files import refuse_inside, videos_folder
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
    """

    video: str
    start: float
    end: float
    score: float
    video_id: str
    confident: bool | None = None


class VideoLibrary:
    """The videos under a folder, with their index. The folder is only ever read.

    Every method may be called from any thread. While `update` runs, here or in another process, the other methods
    see the videos that are finished. A `video` argument is an indexed video's id or relative path; nothing else is
    ever opened. Call `update` before the first `search`.

    Args:
        folder: The videos, in any depth of subfolders.
        encoder: A CLIP, SigLIP or SigLIP 2 model, as a hub name or a folder. It is downloaded here, if need be.
            The default is that of `model`, else that of an existing `index`, else SigLIP 2.
        fps: Rows a second, with its default chosen in the same way. It is 1 for a new index.
        index: The index's folder. The default lies in the user's cache folder.
        model: As in `use_model`.
        skip_still: Whether a frame that has not changed takes the row of the one before. The default is no.
        dtype: "float32" or "bfloat16", for encoding frames. The default is bfloat16 on an accelerator only.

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
        self, on_progress: Callable[[Progress], object] = lambda _: None, stop: threading.Event | None = None
    ) -> Update:
        """Encodes the files that are new or changed, and forgets those that have gone. It can take hours.

        A broken video is skipped, and not tried again until it changes. If the folder is being indexed already, this
        returns at once with `busy` set.

        Args:
            on_progress: Called on this thread after every few frames.
            stop: Once it is set, the update ends within a few frames. Finished videos are kept.
        """

        def report(progress: Progress) -> None:
            self.progress = progress
            on_progress(progress)

        def run() -> Update:
            return Indexer(self._root, self._store, self._extractor, report, stop or threading.Event()).run()

        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(files.locked(self.index / f".{files.digest(self._root)}.lock", "busy"))
            except CaemError:
                return Update(busy=True)
            try:
                return run()
            except DamagedIndex as damage:
                logger.warning("%s", damage)
                return run()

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
        ready = self._ready.all()
        contents = [video.content for video in ready]
        model = self.model
        answers = []
        vectors = [self._direction(queries[0])] if len(queries) == 1 else list(self._vectors(queries))
        for query, direction in zip(queries, vectors, strict=True):
            scale = self._scale(query, direction, ready)
            scan = ranking.Scan(contents, direction, self._rate, scale, Hint(length), lambda n: ready[n].is_there())
            wanted = max(2 * top_k, with_model.FEWEST_CANDIDATES) if model else top_k
            spans = scan.matches() if all else scan.best(wanted, per_video)
            if model:
                trained = with_model.ask_model(model, query, contents, spans, self._rate)
                spans = with_model.combined(trained, spans, scale)
                if all:
                    spans = [span for span in spans if scale.is_confident(span.score)]
                else:
                    spans = ranking.shortlist(spans, top_k, per_video, len(ready), scale)
            answers.append(
                [
                    Match(ready[n].video.path, start, end, score, ready[n].video.id, scale.is_confident(score))
                    for n, start, end, score in spans
                ]
            )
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
        scores = self._scale(query, direction, self._ready.all()).score(similarity)
        return np.minimum((np.arange(len(scores)) + 0.5) / self._rate, self.video(video).duration), scores

    def peak(self, query: str, match: Match) -> float:
        """The time in a match whose frame fits the query best, as for a thumbnail."""
        rows = self.rows(match.video)
        first = min(int(match.start * self._rate), len(rows) - 1)
        inside = rows[first : max(math.ceil(match.end * self._rate), first + 1)]
        time = (first + int((unit_rows(inside) @ self._direction(query)).argmax()) + 0.5) / self._rate
        return min(max(time, match.start), match.end)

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
        """
        source = self.file(video)
        if cut.plays_in_browsers(source):
            return source
        copy = self._store.preview_file(self._ready.find(video).checksum)
        with files.locked(copy.with_name(f".{copy.name}.lock")):
            if not copy.exists():
                cut.write_clip(source, copy, max_height=PREVIEW_HEIGHT)
        files.make_private(copy)
        return copy

    def write_features(self, output: files.PathLike, videos: Iterable[str] | None = None) -> None:
        """Writes the rows of these videos, or of all that are ready, as the HDF5 file that `caem extract` would.

        It replaces `output`. Labels name a video by its relative path, and a model trained on it suits `use_model`.
        """
        refuse_inside(self.folder, output, "feature file")
        paths = [video.path for video in (self.videos() if videos is None else map(self.video, videos))]
        names = video_ids(paths)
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
