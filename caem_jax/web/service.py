"""Everything that the page can do, in Python. The routes only call this."""

import math
import re
import threading
from collections.abc import Callable

import cachetools
import numpy as np

from caem_jax import files
from caem_jax.errors import CaemError, argument
from caem_jax.readers.sheet import SheetOptions
from caem_jax.search import NO_LEVEL
from caem_jax.search.index.video_files import folder_of, refuse_inside, videos_path
from caem_jax.search.library import VideoLibrary
from caem_jax.search.media.timelines import Clip, as_timeline
from caem_jax.search.query.matches import Match
from caem_jax.search.query.query import Example
from caem_jax.search.results import as_clips, clip_name
from caem_jax.storage.outputs import OutputKind, claim
from caem_jax.web import MAX_CLIP_SECONDS, schemas
from caem_jax.web.background import BackgroundIndexer, Previews
from caem_jax.web.labels.footage import VideoSnapshot
from caem_jax.web.labels.label_file import LabelFile
from caem_jax.web.labels.labelling import LabelService, checked_span
from caem_jax.web.schemas import Gone, NotFound, NotReady
from caem_jax.web.training.job import TrainingJob
from caem_jax.web.training.models import Models

CURVE_POINTS = 1_000
KEPT_PICTURES = 100
THUMBNAIL_HEIGHT = 240
_LABELS = OutputKind("a table of labels", lambda _: True)  # It is edited row by row, and never replaced.


class Service:
    """A folder of videos with its labels and its models.

    Args:
        folder: The videos.
        labels: The CSV file of labels. One that is not such a table is refused here.
        open_library: Opens the folder's library. It runs in the background, since it may download an encoder.
        model: The folder of the model that `open_library` uses, if any.
        options: How the labels are read.

    Attributes:
        failure: What kept the library from opening, if anything did.
        transcribes: Whether to transcribe from the start.
    """

    def __init__(
        self,
        folder: files.PathLike,
        labels: files.PathLike,
        open_library: Callable[[], VideoLibrary],
        model: files.PathLike | None = None,
        options: SheetOptions | None = None,
    ) -> None:
        given = videos_path(folder)
        self.folder = folder_of(given)
        self._file = LabelFile(labels, options)
        refuse_inside(given, self._file.path, f"{argument('labels')} file")
        refuse_inside(given, self._file.workdir, "folder for models")
        claim(self._file.path, _LABELS)
        self._file.read(VideoSnapshot())
        self.labels = LabelService(self._file, self._indexed)
        self.models = Models(self._file.workdir, model)
        self.training_job = TrainingJob(self._file.workdir)
        self.transcribes = False
        self._pictures: cachetools.LRUCache[str, Example] = cachetools.LRUCache(KEPT_PICTURES)
        self._keeping_pictures = threading.Lock()
        self._failed_on: object = None
        self._opening = threading.Lock()
        self._is_closed = False
        self.failure: Exception | None = None
        self._open_library, self._previews = open_library, Previews(lambda video: self.library.preview(video))
        self._opened: tuple[VideoLibrary, BackgroundIndexer] | None = None

    def start(self, on_failure: Callable[[], object] = lambda: None) -> None:
        def run() -> None:
            try:
                library = self._open_library()
                with self._opening:
                    if not self._is_closed:
                        self.models.resume(library)
                        library.search("The first search compiles the encoder.")
                        self._opened = library, BackgroundIndexer(library, self.labels.follow, self.transcribes)
            except Exception as error:
                self.failure = error
                on_failure()

        threading.Thread(target=run, name="opener", daemon=True).start()

    def close(self) -> None:
        self.training_job.cancel(is_closing=True)
        with self._opening:  # A process aborts if it ends while a thread is inside XLA.
            self._is_closed = True
        if self._opened:
            self._opened[1].close()

    @property
    def library(self) -> VideoLibrary:
        return self._require_opened()[0]

    def _require_opened(self) -> tuple[VideoLibrary, BackgroundIndexer]:
        if self._opened is None:
            raise NotReady("The encoder is still loading. Try again in a moment.")
        return self._opened

    def _indexed(self) -> VideoSnapshot:
        return self._opened[1].videos() if self._opened else VideoSnapshot()

    def status(self) -> schemas.Status:
        indexing = self._opened[1].status() if self._opened else schemas.Indexing()
        self._forget_a_mended_failure()
        warnings = (*self._file.warnings(), self.models.warning)
        return schemas.Status(
            folder=str(self.folder),
            labels_file=str(self._file.path),
            labels_version=self._file.version(),
            models_version=self.models.version(),
            warnings=[warning for warning in warnings if warning],
            model=self.models.current,
            indexing=indexing,
            training=self.training_job.status,
        )

    def _forget_a_mended_failure(self) -> None:
        """Why training failed stops being news once the labels or the videos have changed."""
        now = (self._file.version(), self._indexed().version) if self.training_job.status.state == "failed" else None
        if now and self._failed_on not in (None, now):
            self.training_job.forget_outcome()
        self._failed_on = now

    def look_for_videos(self) -> None:
        if self._opened:
            self._opened[1].look_again()

    def transcribe(self, is_wanted: bool) -> None:
        self._require_opened()[1].transcribe(is_wanted)

    def add_picture(self, content: bytes, name: str) -> schemas.Picture:
        example = self.library.picture(content, name)
        picture = schemas.Picture(id=files.digest_bytes(content))
        with self._keeping_pictures:
            self._pictures[picture.id] = example
        return picture

    def _query(self, asked: schemas.Asked) -> str | Example:
        if not asked.like:
            return asked.q
        if moment := re.fullmatch(r"(\w+),(\d{1,9}\.?\d*),(\d{1,9}\.?\d*)", asked.like):
            return self.library.moment(self.video(moment[1]).id, float(moment[2]), float(moment[3]))
        with self._keeping_pictures:
            if asked.like not in self._pictures:
                raise NotFound("The server does not hold this picture, as after a restart. Give it again.")
            return self._pictures[asked.like]

    def search(self, asked: schemas.Search) -> schemas.SearchResponse:
        library, indexer = self._require_opened()
        query = self._query(asked)
        videos = self._indexed()
        version = indexer.version(videos)
        is_partial = indexer.status().state != "ready"
        coverage = library.coverage().remark() if is_partial else ""
        matches = library.search(query, asked.top_k, all=asked.all, in_=asked.in_, **asked.narrowing())
        indexer.fill_in_first(matches)
        notes = library.remarks(query, asked.in_, **asked.narrowing())
        if any(match.source == "picture" for match in matches):
            notes += [note for note in library.remarks(query, "picture") if note not in notes]
        if any(match.confident is None for match in matches):
            notes.append(NO_LEVEL)
        if coverage:
            notes.append(coverage)
        return schemas.SearchResponse(
            results=[schemas.SearchResult(**vars(match), peak=self._peak(query, match)) for match in matches],
            videos=len(library.narrowed(**asked.narrowing())),
            index_version=version,
            notes=notes,
        )

    def results_timeline(self, listed: schemas.Listed, format: str) -> str:
        matches = [Match(**result.model_dump(exclude={"peak", "copies"})) for result in listed.results]
        # A video that was renamed since is found by its id.
        paths = {(video.id, files.shown(video.path)): video.path for video in self.library.videos()}
        own = {match.video: paths.get((match.video_id, match.video), match.video_id) for match in matches}
        clips = as_clips({listed.q or "like a picture": matches}, lambda video: self.library.file(own[video]))
        return as_timeline(clips, f".{format}")

    def labels_timeline(self, format: str) -> str:
        library = self.library
        usable = [label for label in self.labels.all().labels if label.video_id and not label.problem]
        clips = [Clip(library.file(label.video_id or ""), label.start, label.end, label.query) for label in usable]
        return as_timeline(clips, f".{format}")

    def _peak(self, query: str | Example, match: Match) -> float:
        try:
            return self.library.peak(query, match)
        except CaemError:  # The video has left the index since the search.
            return match.start

    def videos(self) -> list[schemas.ListedVideo]:
        return [schemas.ListedVideo(**vars(video)) for video in self.library.videos()]

    def video(self, video: str) -> schemas.ListedVideo:
        """An indexed video that is still there."""
        library = self.library
        try:
            found = schemas.ListedVideo(**vars(library.video(video)))
        except CaemError:
            raise NotFound("This video is not in the index. It may have been moved away or deleted.") from None
        try:
            library.file(video)
        except CaemError:
            self.look_for_videos()
            raise Gone(
                f"{found.path} has gone or changed since it was indexed. Put it back, or search again."
            ) from None
        return found

    def curve(self, video: str, asked: schemas.Stretch) -> schemas.ScoreCurve:
        times, scores = self.library.curve(self._query(asked), self.video(video).id, asked.in_)
        first, last = np.searchsorted(times, [asked.start, math.inf if asked.end is None else asked.end])
        rows = np.arange(max(first - 1, 0), min(last + 1, len(times)))
        parts = np.array_split(rows, min(len(rows), CURVE_POINTS)) if len(rows) else []
        best = [part[scores[part].argmax()] for part in parts]
        return schemas.ScoreCurve(times=times[best].tolist(), scores=scores[best].tolist())

    def words(self, video: str, track: str | None) -> list[schemas.SpokenLine]:
        return [schemas.SpokenLine(**cue._asdict()) for cue in self.library.cues(self.video(video).id, track)]

    def thumbnail(self, video: str, seconds: float) -> bytes:
        return self.library.thumbnail(video, min(seconds, self.video(video).duration), THUMBNAIL_HEIGHT)

    def playback(self, video: str) -> schemas.Playback:
        return schemas.Playback(ready=self._previews.wait_for(self.video(video).id, 0.5) is not None)

    def media(self, video: str) -> files.Path:
        file = self._previews.wait_for(self.video(video).id, 20)
        if file is None:
            raise NotReady("A copy of this video that browsers can play is still being made. Try again later.")
        return file

    def clip(
        self, video: str, start: float, end: float, query: str, rank: int | None, folder: files.Path
    ) -> files.Path:
        """Writes the clip into the folder, under the name that its download should have."""
        found = self.video(video)
        start, end = checked_span(start, end, found.duration)
        if end - start > MAX_CLIP_SECONDS:
            raise CaemError(f"A clip can last up to {MAX_CLIP_SECONDS // 60} minutes. Choose a shorter span.")
        clip = folder / clip_name(query, rank, Match(found.path, start, end, 0, video))
        self.library.write_clip(video, start, end, clip)
        return clip

    def add_label(self, new: schemas.NewLabel) -> schemas.SavedLabel:
        self.video(new.video_id)
        return self.labels.add(new)

    def train(self) -> schemas.Training:
        self._failed_on = None
        return self.training_job.start(self.library, self.labels.all())

    def choose_model(self, name: str) -> schemas.Model:
        self._file.require_drive()
        model = self.models.choose(self.library, name)
        self.library.search("The first search compiles the model.")
        return model

    def delete_model(self, name: str) -> None:
        self._file.require_drive()
        self.models.delete(self.library, name)
        self.training_job.forget_outcome()
