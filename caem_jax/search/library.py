"""VideoLibrary: a folder of videos that can be searched with a sentence."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.encoders.extractor import SPEECH_RATE, same_rows
from caem_jax.encoders.protocols import require_sentences
from caem_jax.errors import CaemError, argument
from caem_jax.inference.moments import Curve
from caem_jax.readers.cues import Cue
from caem_jax.readers.features import unit_rows
from caem_jax.search import NO_LEVEL, NO_TEXT, ONLY_SAID
from caem_jax.search.index import location
from caem_jax.search.index.catalogue import DamagedIndex, despite_damage
from caem_jax.search.index.coverage import LEADING, Coverage, encoded_share, job_of, missing_at_ends
from caem_jax.search.index.encoding import Encoder, Job
from caem_jax.search.index.extraction import Source, video_ids, write_features
from caem_jax.search.index.indexing import Indexer, Update, take_lock
from caem_jax.search.index.narrowing import Date, Globs, Narrowing
from caem_jax.search.index.progress import Progress
from caem_jax.search.index.ready import IndexedVideo, ReadyVideo, ReadyVideos
from caem_jax.search.index.video_files import (
    folder_of,
    names_under,
    refuse_inside,
    videos_path,
    videos_under,
    with_subtitles,
)
from caem_jax.search.media import cut
from caem_jax.search.query.matches import Match, Searcher, is_of_speech
from caem_jax.search.query.pictures import Pictures
from caem_jax.search.query.query import Direction, Example, Wanted, sources
from caem_jax.search.query.speech import Speech, quoted_phrases
from caem_jax.search.speech import transcripts
from caem_jax.storage.outputs import refuse_inputs
from caem_jax.video import subtitles

if TYPE_CHECKING:
    from caem_jax.inference.grounder import Grounder

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

PREVIEW_HEIGHT = 720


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
        self._narrowing = Narrowing.of(include, exclude, after, before)
        if self._given != self.folder:
            self._narrowing = dataclasses.replace(self._narrowing, file=self._given.name)
        if index is not None:
            refuse_inside(self._given, index, argument("index"))
        grounder = _as_grounder(model)
        needed = grounder.saved.features["extractor"] if grounder else {}
        self._store, self._extractor = location.open_index(
            None if index is None else files.absolute(index),
            encoder,
            fps,
            skip_still,
            needed=None if is_of_speech(grounder) else needed,
            dtype=dtype,
        )
        self.index = self._store.place
        self.extractor = self._extractor.description
        self.progress = Progress()
        self._root = os.fspath(self.folder)
        self._rate = self.extractor["rows_per_second"]
        self._transcribing = transcripts.Transcribing(self._store.transcripts, transcriber, language)
        self._ready = ReadyVideos(self.folder, self._store, self._narrowing)
        self._pictures = Pictures(self._store, self._extractor)
        if is_of_speech(grounder) and not speech_encoder:
            self._speech = Speech(self._store, self._root, needed["model"], needed["revision"])
        else:
            self._speech = Speech(self._store, self._root, speech_encoder)
        if subtitle_encoding is not None:
            self._speech.tracks.keep_subtitle_encoding(subtitle_encoding)
        self.model: Grounder | None = None
        self.use_model(grounder)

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
            quick: Makes only the first pass, of about one frame in 8 seconds, after which every video can be searched.
            wait: Whether to wait for another process that is indexing the folder, and then do what it has left.
            shared: Whether every process of a JAX cluster makes this call, and encodes a share of the videos.
        """
        stop = stop or threading.Event()
        report = functools.partial(self._report, on_progress)
        indexer = Indexer(self._root, self._store, self._extractor, report, stop, quick, shared=shared)

        def attempt() -> Update:
            indexer.only = self._admitted(names_under) if self._narrowing else None
            update = indexer.run(wait or shared)
            if not (update.busy or (shared and jax.process_index())):
                update.broken |= self._update_text(report, stop)
                if not self._narrowing:
                    update.broken |= subtitles.unpaired(self._root, names_under(self._root, skip=self.index))
            return update

        return despite_damage(attempt)

    def _mending(self, work: Callable[[], Result]) -> Result:
        """Damage may lie in a part of the catalogue that no update has read."""

        def attempt() -> Result:
            try:
                return work()
            except DamagedIndex:
                self.update(quick=True)
                raise

        return despite_damage(attempt)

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
        stop = stop or threading.Event()
        run = functools.partial(
            self._transcribing.run, on_progress=functools.partial(self._report, on_progress), stop=stop
        )
        name = f".{files.digest(self._root)}.transcribing"
        problems: dict[str, str] = {}
        if shared and jax.process_index():
            with transcripts.dealt_out([], self.index / f"{name}.json") as share:
                list(run(share))
            return problems
        with contextlib.ExitStack() as stack:
            take_lock(stack, self.index / f"{name}.lock", f"transcribing {self._root}")
            if shared:  # What fails here is tried again below, and named.
                with transcripts.dealt_out(self._to_transcribe(), self.index / f"{name}.json") as share:
                    list(run(share))
                self._read_transcripts()
            # Video by video, since each can then be searched while the next is heard.
            for problem in run(self._to_transcribe()):
                problems |= problem
                self._read_transcripts()
        return problems

    def _to_transcribe(self) -> list[Job]:
        return self._transcribing.waiting(self._speech.tracks, self._ready.all())

    def _read_transcripts(self) -> None:
        self._mending(lambda: self._update_text(lambda _: None, threading.Event()))

    def wordless(self) -> list[IndexedVideo]:
        """The videos that were transcribed, and have neither words nor subtitles but forced ones."""
        texts = self._speech.tracks.by_path()
        bare = {path for path, text in texts.items() if all(map(subtitles.is_forced, text.tracks))}
        ready = (each for each in self._ready.all() if each.video.path in bare)
        return [each.video for each in ready if self._store.transcripts.whole(each.checksum)]

    def untranscribed(self) -> list[IndexedVideo]:
        """The videos that have sound, and neither subtitles nor a whole transcript."""
        unheard = {path for path, text in self._speech.tracks.by_path().items() if text.is_unheard}
        return [video for video in self.videos() if video.path in unheard]

    def count_with_text(self) -> int:
        return len(self._tracks_by_video())

    def text_version(self) -> str:
        # It differs after any of the text has changed, or got its rows.
        return files.digest([self._tracks_by_video(), self._speech.encoded_count()])

    def _tracks_by_video(self) -> list[dict[str, str]]:
        texts = self._speech.tracks.by_path()
        return [text.tracks for video in self.videos() if (text := texts.get(video.path)) and text.tracks]

    def _report(self, on_progress: Callable[[Progress], object], progress: Progress) -> None:
        self.progress = progress
        on_progress(progress)

    def _update_text(self, report: Callable[[Progress], object], stop: threading.Event) -> dict[str, str]:
        videos = self._ready.all()
        problems = transcripts.read_changes(self._speech.tracks, self._store.transcripts, videos, stop)
        self._speech.encode(videos, report, stop)
        return problems

    def _admitted(self, listed: Callable[[files.Path], list[str]]) -> list[str]:
        paths = [self._narrowing.file] if self._narrowing.file else listed(self.folder)
        return self._narrowing.admitted(paths, self._root, self._store)

    def coverage(self) -> Coverage:
        """How many `videos` a search sees now, how many are `waiting`, and the share of frames that is `encoded`."""
        ready = self._ready.all()
        settled = {path for path, entry in self._store.entries(self._root).items() if entry.problem}
        waiting = set(self._admitted(videos_under)) - settled - {video.video.path for video in ready}
        return Coverage(len(ready), len(waiting), self.encoded_share() if ready else float(not waiting))

    def encoded_share(self) -> float:
        return encoded_share(self._ready.distinct())

    def fill_in(self, matches: Sequence[Match]) -> bool:
        """After a quick update, encodes the frames around the ends of the five best of these matches.

        It returns whether any were missing, in which case the search is worth repeating.
        """
        seen = [match for match in matches[:LEADING] if match.source == "picture"]
        moments = [(self._ready.find(match.video), match.start, match.end) for match in seen]
        missing = missing_at_ends(moments, self._rate)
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
        sentences = queries if isinstance(queries, str) else [q for q in queries if not isinstance(q, Example)]
        require_sentences(sentences)
        if in_ == "speech" and len(sentences) < len(queries):
            raise CaemError("A picture cannot be looked for in speech. Search the picture, or give a sentence.")
        wanted = Wanted(top_k, per_video, length, all)
        if all and in_ != "speech":
            self.require_level()

        def search() -> list[list[Match]]:
            searcher = Searcher(self._pictures, self._speech, self._narrowed(**narrowing), self.model, wanted)
            return searcher.search(queries, sources(in_))

        return self._mending(search)

    def narrowed(self, **narrowing: Any) -> list[IndexedVideo]:
        """The videos that a search with this `include`, `exclude`, `after` and `before` sees."""
        return [ready.video for ready in self._narrowed(**narrowing)]

    def _narrowed(self, **given: Any) -> list[ReadyVideo]:
        narrowing = Narrowing.of(**given)
        ready = self._ready.all()
        if not narrowing:
            return ready
        paths = set(narrowing.admitted((video.video.path for video in ready), self._root, self._store))
        return [video for video in ready if video.video.path in paths]

    def picture(self, image: files.PathLike | bytes, name: str = "The picture") -> Example:
        """A picture's file, or its bytes and what to `name` them in a message, as a query."""
        return Example(unit_rows(self._extractor.picture_row(image, name)[None])[0])

    def moment(self, video: str, start: float, end: float) -> Example:
        """Those seconds of a video, as a query for more that look like them."""
        mean = unit_rows(self._rows_within(video, start, end)[1]).mean(axis=0)
        return Example(unit_rows(mean[None])[0], (self.video(video).id, start, end))

    def require_level(self) -> None:
        """Raises a `CaemError` if this encoder cannot tell a match from what is only the closest."""
        if not self._pictures.has_level:
            raise CaemError(f"{NO_LEVEL} Leave out {argument('all')}, or use the default encoder.")

    def remarks(self, query: str | Example, in_: str | None = None, **narrowing: Any) -> list[str]:
        """What the user should know about how the query is read."""
        if isinstance(query, Example):
            return []
        hears = in_ == "speech" or (not in_ and self._speech.has_text(self._narrowed(**narrowing)))
        return self.speech_remarks(query, in_, **narrowing) if hears else self._pictures.remarks(query)

    def speech_remarks(self, query: str, in_: str | None, **narrowing: Any) -> list[str]:
        # The picture's remarks are also given as warnings, and these are not.
        videos = self._narrowed(**narrowing)
        if not self._speech.has_text(videos):
            return [NO_TEXT] if in_ == "speech" else []
        is_unsaid = quoted_phrases(query) and not in_ and not self._speech.is_said(query, videos)
        return [remark for remark in (ONLY_SAID if is_unsaid else None, self._speech.failure) if remark]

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
        ready = self._ready.find(video)
        count = len(ready.content.rows) if ready.video.has_picture else math.ceil(ready.video.duration * self._rate)
        times = np.minimum((np.arange(count) + 0.5) / self._rate, ready.video.duration)
        scores = np.zeros(len(times))
        if "picture" in sources(in_) and ready.video.has_picture:
            direction = self._direction(query)
            similarity = Curve.of(ready.content.rows, direction, 1 / self._rate).by_row()
            scores = self._pictures.scale(query, direction, self._ready.distinct()).score(similarity)
        is_said = isinstance(query, str) and in_ != "picture"
        said = self._speech.curve(str(query), ready, self._ready.all()) if is_said else None
        if said is not None:
            at_times = said[np.minimum(times * SPEECH_RATE, len(said) - 1).astype(int)]
            scores *= not quoted_phrases(str(query))
            scores = np.maximum(scores, at_times)
        return times, scores

    def peak(self, query: str | Example, match: Match) -> float:
        """The time in a match whose frame fits the query best, as for a thumbnail. For speech it is the middle."""
        if match.source == "speech":
            return (match.start + match.end) / 2
        first, inside = self._rows_within(match.video, match.start, match.end)
        seconds = (first + int((unit_rows(inside) @ self._direction(query)).argmax()) + 0.5) / self._rate
        return min(max(seconds, match.start), match.end)

    def _direction(self, query: str | Example) -> Direction:
        if not isinstance(query, Example):
            require_sentences([query])
        return self._pictures.directions([query])[0]

    def _rows_within(self, video: str, start: float, end: float) -> tuple[int, Float[np.ndarray, "rows width"]]:
        """With the number of the first. There is at least one."""
        rows = self.rows(video)
        first = min(max(int(start * self._rate), 0), len(rows) - 1)
        return first, rows[first : max(math.ceil(end * self._rate), first + 1)]

    def rows(self, video: str) -> Float[np.ndarray, "rows width"]:
        """The video's feature rows, as `caem extract` gives them. They are read-only."""
        ready = self._ready.find(video)
        if not ready.video.has_picture:
            raise CaemError(f"{ready.video.path} has sound and no picture. Search what is said in it, or give a video.")
        return ready.content.rows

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
        Videos that have had only the first pass are completed first, and files with no picture are left out.
        """
        refuse_inside(self._given, output, "feature file")
        named = self.videos() if videos is None else map(self.video, videos)
        paths = [video.path for video in named if video.has_picture]
        refuse_inputs([output], with_subtitles(self.folder, paths))
        names = video_ids(paths)
        jobs = [job_of(video) for video in map(self._ready.find, paths) if video.content.draft]
        for job, _, is_over in Encoder(self._store, self._extractor, self._store.is_final).run(jobs, quick=False):
            if job.error:
                raise job.error
            if is_over:
                self._store.adopt_draft(job.checksum)
        found = {name: self._ready.find(path) for name, path in names.items()}
        write_features(output, self.extractor, {name: Source.of(ready, ready.content) for name, ready in found.items()})

    def speech_features(self) -> tuple[dict[str, Any], dict[str, Source]]:
        # What made the rows of the text, and by their paths the videos that have whole text.
        extractor = self._speech.required().extractor.description
        unheard = set(self.untranscribed())
        found = {}
        for ready in self._ready.all():
            if ready.video not in unheard and (content := self._speech.content(ready)):
                found[ready.video.path] = Source.of(ready, content)
        return extractor, found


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
