"""VideoLibrary: a folder of videos that can be searched with a sentence.

It holds the documented methods. `updating.py` does the indexing, `query/` the searching, and `media/` the cutting.
"""

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.encoders.extractor import same_rows
from caem_jax.errors import CaemError, argument
from caem_jax.readers.cues import Cue
from caem_jax.search.index import location
from caem_jax.search.index.coverage import Coverage
from caem_jax.search.index.encoding import Pass
from caem_jax.search.index.extraction import video_ids, write_features
from caem_jax.search.index.indexing import Update
from caem_jax.search.index.narrowing import Date, Globs, VideoFilter
from caem_jax.search.index.progress import Progress
from caem_jax.search.index.ready import IndexedVideo, ReadyVideos
from caem_jax.search.index.video_files import folder_of, refuse_inside, videos_path, with_subtitles
from caem_jax.search.media import cut, previews
from caem_jax.search.query.matches import Match, is_of_speech
from caem_jax.search.query.query import Example, SearchOptions
from caem_jax.search.query.querying import Queries
from caem_jax.search.query.speech import SpeechSearch
from caem_jax.search.speech import transcripts
from caem_jax.search.updating import Updater
from caem_jax.storage.outputs import refuse_inputs

if TYPE_CHECKING:
    from caem_jax.inference.grounder import Grounder


class VideoLibrary:
    """The videos under a folder, with their index. The folder is only ever read.

    Every method may be called from any thread. While `update` runs, here or in another process, the other methods
    see the videos that have rows. A `video` argument is an indexed video's id or relative path; nothing else is
    ever opened. Call `update` before the first `search`.

    Args:
        folder: The videos, in any depth of subfolders, or a single video.
        encoder: A CLIP, SigLIP or SigLIP 2 model, as a hub name or a folder. It is downloaded here, if need be.
            The default is that of `model`, else that of an existing `index`, else google/siglip2-base-patch16-224.
        fps: Frames encoded a second. The default is that of `model`, else that of an existing `index`, else 1.
        index: The index's folder. The default lies in the user's cache folder.
        model: A run folder, a model folder or hf://OWNER/NAME that ranks the moments. Without one: zero-shot.
        skip_still: Whether an unchanged frame, as on a fixed camera, takes the row before it. The default is no.
        dtype: "float32" or "bfloat16", for encoding frames. The default is bfloat16 where the hardware has it.
        speech_encoder: The sentence encoder of subtitles and transcripts. It is downloaded once there is text. The
            default is that of `model`, else the one that the index last used, else
            sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2.
        transcriber: The Whisper model of `transcribe`, as a hub name or a folder. The default is openai/whisper-base.
        language: The code of the language that is spoken, such as "de". The default is to detect it in each passage.
        subtitle_encoding: The encoding of subtitles that are not UTF, such as "iso-8859-2". The index keeps it for
            this folder. The default is a guess for each file, and "" goes back to that.
        include: One glob or several, such as "day1" or "*.mov". Only videos whose path, name or folder fits one count.
        exclude: One glob or several. Videos whose path, name or folder fits one are left out.
        after: A date such as "2024-05-31". Only videos of that day and later count, by the date of their recording,
            or else of their file.
        before: A date, as `after` is. Only videos from before that day count.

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
        speech_encoder: str | None = None,
        transcriber: str | None = None,
        language: str | None = None,
        subtitle_encoding: str | None = None,
        include: Globs = None,
        exclude: Globs = None,
        after: Date = None,
        before: Date = None,
    ) -> None:
        self._given = videos_path(folder)
        self.folder = folder_of(self._given)
        narrowing = VideoFilter.of(include, exclude, after, before)
        if self._given != self.folder:
            narrowing = dataclasses.replace(narrowing, file=self._given.name)
        if index is not None:
            refuse_inside(self._given, index, argument("index"))
        grounder = _as_grounder(model)
        needed = grounder.saved.features["extractor"] if grounder else {}
        self._store, extractor = location.open_index(
            None if index is None else files.absolute(index),
            encoder,
            fps,
            skip_still,
            needed=None if is_of_speech(grounder) else needed,
            dtype=dtype,
        )
        self.index = self._store.place
        self.extractor = extractor.description
        self._ready = ReadyVideos(self.folder, self._store, narrowing)
        if is_of_speech(grounder) and not speech_encoder:
            self._speech = SpeechSearch(self._store, self._ready.folder, needed["model"], needed["revision"])
        else:
            self._speech = SpeechSearch(self._store, self._ready.folder, speech_encoder)
        if subtitle_encoding is not None:
            self._speech.tracks.keep_subtitle_encoding(subtitle_encoding)
        transcribing = transcripts.TranscriptWriter(self._store.transcripts, transcriber, language)
        self.updater = Updater(self._store, extractor, self._ready, self._speech, transcribing)
        self.queries = Queries(self._store, extractor, self._ready, self._speech)
        self.model: Grounder | None = None
        self.use_model(grounder)

    @property
    def progress(self) -> Progress:
        return self.updater.progress

    def use_model(self, model: "files.PathLike | Grounder | None") -> None:
        """Chooses what searches from now on: a run folder, a model folder or a `Grounder`, or None for zero-shot.

        The model must have been trained on rows like this index's, as `write_features` and `caem extract` give them.
        """
        grounder = _as_grounder(model)
        if grounder:
            needed = grounder.saved.features["extractor"]
            held = self._speech.required().extractor.description if is_of_speech(grounder) else self.extractor
            if not same_rows(needed, held):
                raise CaemError(
                    f"This model was trained on rows of {location.describe(needed)}, and the index holds those of "
                    f"{location.describe(held)}. Leave out {argument('encoder')}, {argument('speech_encoder')}, "
                    f"{argument('fps')} and {argument('index')}, or give another model."
                )
        self.model = grounder

    def update(
        self,
        on_progress: Callable[[Progress], object] = lambda _: None,
        stop: threading.Event | None = None,
        *,
        quick: bool = False,
        wait: bool = False,
        shared: bool = False,
    ) -> Update:
        """Encodes the videos and subtitles that are new or changed, and forgets those that have gone.

        It can take hours. A broken video is skipped, and not tried again until it changes. If the folder is being
        indexed already, this returns at once with `busy` set.

        Args:
            on_progress: Called on this thread after every few frames.
            stop: Once it is set, the update ends within a few frames. The next goes on from there.
            quick: Makes only the first pass, of one frame in 4 to 8 seconds, after which every video can be searched.
            wait: Whether to wait for another process that is indexing the folder, and then do what it has left.
            shared: Whether every process of a JAX cluster makes this call, and encodes a share of the videos.
        """
        stop = stop or threading.Event()
        if quick:
            return self.updater.first_pass(on_progress, stop, wait, shared)
        return self.updater.update(on_progress, stop, Pass.FULL, wait, shared)

    def transcribe(
        self,
        on_progress: Callable[[Progress], object] = lambda _: None,
        stop: threading.Event | None = None,
        *,
        shared: bool = False,
    ) -> dict[str, str]:
        """After an update, transcribes the videos that have sound and no subtitles. It returns why any cannot be.

        The arguments are those of `update`. A transcript stays in the index, and a stopped one goes on where it was.
        """
        return self.updater.transcribe(on_progress, stop or threading.Event(), shared)

    def wordless(self) -> list[IndexedVideo]:
        """The videos that were transcribed, and have neither words nor subtitles but forced ones."""
        return self.updater.wordless()

    def untranscribed(self) -> list[IndexedVideo]:
        """The videos that have sound, and neither subtitles nor a whole transcript."""
        return self.updater.untranscribed()

    def coverage(self) -> Coverage:
        """How many `videos` a search sees now, how many are `waiting`, and the share of frames that is `encoded`."""
        return self.updater.coverage()

    def fill_in(self, matches: Sequence[Match]) -> bool:
        """After a quick update, encodes the frames around the ends of the five best of these matches.

        It returns whether any were missing, in which case the search is worth repeating.
        """
        return self.updater.fill_in(matches)

    def videos(self) -> list[IndexedVideo]:
        """The videos that are ready, in the order of their paths."""
        return [ready.video for ready in self._ready.all()]

    def video(self, video: str) -> IndexedVideo:
        """The indexed video with this id or relative path."""
        return self._ready.find(video).video

    def file(self, video: str) -> files.Path:
        """The video's own file. One that has gone or changed since it was indexed is a `CaemError`."""
        return self._ready.file(video)

    def search(
        self,
        query: str | Example,
        top_k: int = 10,
        *,
        per_video: int | None = None,
        length: float | None = None,
        all: bool = False,
        in_: str | None = None,
        **narrowing: Any,
    ) -> list[Match]:
        """The best moments in the videos that are ready, best first. No two of one source overlap.

        Args:
            query: A sentence that describes the moment or what is said, or what `picture` or `moment` gave.
            top_k: How many moments to give at most.
            per_video: How many of them one video may have. The default is up to 3, or more if the other videos
                have no match to offer.
            length: A hint: the seconds that such a moment typically lasts.
            all: Gives every confident moment and no other, whatever `top_k` and `per_video` are.
            in_: "picture" or "speech", to search that alone.
            **narrowing: `include`, `exclude`, `after` and `before`, as for the library, but for this search alone.
        """
        return self.search_many([query], top_k, per_video=per_video, length=length, all=all, in_=in_, **narrowing)[0]

    def search_many(
        self,
        queries: Sequence[str | Example],
        top_k: int = 10,
        *,
        per_video: int | None = None,
        length: float | None = None,
        all: bool = False,
        in_: str | None = None,
        **narrowing: Any,
    ) -> list[list[Match]]:
        """As `search`, for each of several queries."""
        options = SearchOptions(top_k, per_video, length, all)
        return self.updater.mending(lambda: self.queries.search(queries, options, in_, self.model, **narrowing))

    def narrowed(self, **narrowing: Any) -> list[IndexedVideo]:
        """The videos that a search with this `include`, `exclude`, `after` and `before` sees."""
        return [ready.video for ready in self.updater.mending(lambda: self._ready.narrowed(**narrowing))]

    def picture(self, image: files.PathLike | bytes, name: str = "The picture") -> Example:
        """A picture's file, or its bytes and what to `name` them in a message, as a query."""
        return self.queries.picture(image, name)

    def moment(self, video: str, start: float, end: float) -> Example:
        """Those seconds of a video, as a query for more that look like them."""
        return self.queries.moment(video, start, end)

    def require_level(self) -> None:
        """Raises a `CaemError` if this encoder cannot tell a match from what is only the closest."""
        self.queries.require_level()

    def remarks(self, query: str | Example, in_: str | None = None, **narrowing: Any) -> list[str]:
        """What the user should know about how the query is read."""
        return self.queries.remarks(query, in_, **narrowing)

    def tracks(self, video: str) -> list[str]:
        """The names of the video's subtitles or transcript, with those beside its copies. `Match.track` is one."""
        return list(self._speech.tracks_of(self._ready.find(video), self._ready.all()))

    def cues(self, video: str, track: str | None = None) -> list[Cue]:
        """The `start`, `end` and `text` of what is said in the video, in one of its `tracks`, or else in the first."""
        return self._speech.cues(self._ready.find(video), self._ready.all(), track)

    def curve(
        self, query: str | Example, video: str, in_: str | None = None
    ) -> tuple[Float[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
        """The time of each row, and its zero-shot score on the scale of `Match.score`, of the better source there."""
        return self.queries.curve(query, video, in_)

    def peak(self, query: str | Example, match: Match) -> float:
        """The time in a match whose frame fits the query best, as for a thumbnail. For speech it is the middle."""
        return self.queries.peak(query, match)

    def rows(self, video: str) -> Float[np.ndarray, "rows width"]:
        """The video's feature rows, as `caem extract` gives them. They are read-only."""
        return self._ready.rows(video)

    def thumbnail(self, video: str, seconds: float, height: int = 180) -> bytes:
        """The frame on screen at that time, as a JPEG."""
        return cut.thumbnail(self.file(video), seconds, height)

    def write_clip(self, video: str, start: float, end: float, output: files.PathLike) -> None:
        """Writes those seconds as an MP4 file that plays anywhere, with sound, cut at the frame."""
        refuse_inside(self._given, output, "clip")
        refuse_inputs([output], with_subtitles(self.folder, [self.video(video).path]))
        cut.write_clip(self.file(video), output, start, end)

    def preview(self, video: str) -> files.Path:
        """A file that browsers play, with the same times: the video itself, or else an MP4 copy kept in the index.

        The first call for such a video encodes all of it, which can take minutes. Other callers wait for that one.
        A copy goes a week after it was last asked for, or sooner if the copies take more than 5 GB together.
        """
        return previews.playable(self.file(video), self._ready.find(video).checksum, self._store)

    def write_features(self, output: files.PathLike, videos: Iterable[str] | None = None) -> None:
        """Writes the rows of these videos, or of all that are ready, as the HDF5 file that `caem extract` would.

        It replaces `output`. Labels name a video by its relative path, and a model trained on it suits `use_model`.
        Videos that have had only the first pass are completed first, and files with no picture are left out.
        """
        refuse_inside(self._given, output, "feature file")
        named = self.videos() if videos is None else map(self.video, videos)
        paths = [video.path for video in named if video.has_picture]
        refuse_inputs([output], with_subtitles(self.folder, paths))
        names = video_ids(paths)
        self.updater.complete(paths)
        write_features(output, self.extractor, {name: self._ready.find(path) for name, path in names.items()})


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
