"""Everything that the page can do, in Python. The routes only call this."""

import contextlib
import dataclasses
import functools
import math
import threading
import unicodedata
from collections.abc import Callable

import numpy as np

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.readers.fields import VideoIds
from caem_jax.search.clips import clip_name
from caem_jax.search.library import IndexedVideo, Match, VideoLibrary, refuse_inside, videos_folder
from caem_jax.storage.outputs import Kind, claim
from caem_jax.web import MAX_CLIP_SECONDS, schemas
from caem_jax.web.errors import Gone, NotFound, NotReady, message_of
from caem_jax.web.improving import Improver
from caem_jax.web.indexer import BackgroundIndexer
from caem_jax.web.labels import LabelFile
from caem_jax.web.models import Models
from caem_jax.web.previews import Previews
from caem_jax.web.sheet import Label, shown

CURVE_POINTS = 1_000
THUMBNAIL_HEIGHT = 240
_LABELS = Kind("a table of labels", lambda _: True)  # It is edited row by row, and never replaced.


class Service:
    """A folder of videos with its labels and its models.

    Args:
        folder: The videos.
        labels: The CSV file of labels. One that is not such a table is refused here.
        open_library: Opens the folder's library. It runs in the background, since it may download an encoder.
        model: The folder of the model that `open_library` uses, if any.

    Attributes:
        failure: What kept the library from opening, if anything did.
    """

    def __init__(
        self,
        folder: files.PathLike,
        labels: files.PathLike,
        open_library: Callable[[], VideoLibrary],
        model: files.PathLike | None = None,
    ) -> None:
        self.folder, self.labels = videos_folder(folder), LabelFile(labels)
        refuse_inside(self.folder, self.labels.path, "--labels file")
        refuse_inside(self.folder, self.labels.workdir, "folder for models")
        self.labels.read()
        claim(self.labels.path, _LABELS)
        self.models, self.improver = Models(self.labels.workdir, model), Improver(self.labels.workdir)
        self.failure: Exception | None = None
        self._open_library, self._previews = open_library, Previews(lambda video: self.library.preview(video))
        self._opened: tuple[VideoLibrary, BackgroundIndexer] | None = None

    def start(self, on_failure: Callable[[], object] = lambda: None) -> None:
        def run() -> None:
            try:
                self.models.resume(library := self._open_library())
                library.search("The first search compiles the encoder.")
                self._opened = library, BackgroundIndexer(library)
            except Exception as error:
                self.failure = error
                on_failure()

        threading.Thread(target=run, name="opener", daemon=True).start()

    def close(self) -> None:
        self.improver.cancel()
        if self._opened:
            self._opened[1].close()

    @property
    def library(self) -> VideoLibrary:
        if self._opened is None:
            raise NotReady("The encoder is still loading. Try again in a moment.")
        return self._opened[0]

    def status(self) -> schemas.Status:
        warnings = (self.labels.why_read_only(), self.models.warning)
        return schemas.Status(
            folder=shown(self.folder),
            labels_file=shown(self.labels.path),
            labels_version=self.labels.version(),
            warnings=[message_of(CaemError(warning)) for warning in warnings if warning],
            model=self.models.current,
            indexing=self._opened[1].status() if self._opened else schemas.Indexing(),
            training=self.improver.status,
        )

    def look_for_videos(self) -> None:
        if self._opened:
            self._opened[1].look_again()

    def search(self, query: str, top_k: int) -> list[schemas.Result]:
        return [
            schemas.Result(**vars(dataclasses.replace(match, video=shown(match.video))), peak=self._peak(query, match))
            for match in self.library.search(query, top_k)
        ]

    def _peak(self, query: str, match: Match) -> float:
        try:
            return self.library.peak(query, match)
        except CaemError:  # The video has left the index since the search.
            return match.start

    def videos(self) -> list[schemas.Video]:
        return [_described(video) for video in self.library.videos()]

    def video(self, video: str) -> schemas.Video:
        """An indexed video that is still there."""
        library = self.library
        try:
            found = _described(library.video(video))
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

    def curve(self, video: str, query: str, start: float, end: float | None) -> schemas.Curve:
        times, scores = self.library.curve(query, self.video(video).id)
        first, last = np.searchsorted(times, [start, math.inf if end is None else end])
        rows = np.arange(max(first - 1, 0), min(last + 1, len(times)))
        parts = np.array_split(rows, min(len(rows), CURVE_POINTS)) if len(rows) else []
        best = [part[scores[part].argmax()] for part in parts]
        return schemas.Curve(times=times[best].tolist(), scores=scores[best].tolist())

    def thumbnail(self, video: str, seconds: float) -> bytes:
        return self.library.thumbnail(video, min(seconds, self.video(video).duration), THUMBNAIL_HEIGHT)

    def playback(self, video: str) -> schemas.Playback:
        return schemas.Playback(ready=self._previews.wait_for(self.video(video).id, 0.5) is not None)

    def media(self, video: str) -> files.Path:
        if (file := self._previews.wait_for(self.video(video).id, 20)) is None:
            raise NotReady("A copy of this video that browsers can play is still being made. Try again later.")
        return file

    def clip(self, video: str, start: float, end: float, query: str, folder: files.Path) -> files.Path:
        """Writes the clip into the folder, under the name that its download should have."""
        found = self.video(video)
        start, end = _span(start, end, found.duration)
        if end - start > MAX_CLIP_SECONDS:
            raise CaemError(f"A clip can last up to {MAX_CLIP_SECONDS // 60} minutes. Choose a shorter span.")
        clip = folder / clip_name(query, 1, Match(found.path, start, end, 0, video))
        self.library.write_clip(video, start, end, clip)
        return clip

    def list_labels(self) -> schemas.Labels:
        removed, sheet, find = self.labels.removed(), self.labels.read(), self._video_finder()
        return schemas.Labels(
            labels=[
                schemas.SavedLabel(id=name, video_id=find(row.label.video), **vars(row.label))
                for name, row in sheet.rows.items()
            ],
            removed=[
                schemas.RemovedLabel(id=name, video_id=find(label.video), elsewhere=elsewhere, **vars(label))
                for name, label, elsewhere in removed
            ],
            unread_lines=sheet.unread,
        )

    def add_label(self, new: schemas.NewLabel) -> schemas.SavedLabel:
        video = self.video(new.video_id)
        label = Label(video.path, *_span(new.start, new.end, video.duration), _sentence(new.query))
        return schemas.SavedLabel(id=self.labels.add(label), video_id=video.id, **vars(label))

    def change_label(self, name: str, change: schemas.LabelChange) -> schemas.SavedLabel:
        label = dataclasses.replace(self.labels.label(name), **change.model_dump(exclude_none=True))
        video = self._video_finder()(label.video)
        if change.start is not None or change.end is not None:
            start, end = _span(label.start, label.end, self.library.video(video).duration if video else math.inf)
            label = dataclasses.replace(label, start=start, end=end)
        label = dataclasses.replace(label, query=_sentence(label.query))
        return schemas.SavedLabel(id=self.labels.change(name, label), video_id=video, **vars(label))

    def restore_label(self, name: str) -> schemas.SavedLabel:
        label = self.labels.restore(name)
        return schemas.SavedLabel(id=label.id, video_id=self._video_finder()(label.video), **vars(label))

    def train(self) -> schemas.Training:
        return self.improver.start(self.library, self.list_labels().labels)

    def choose_model(self, name: str) -> schemas.Model:
        model = self.models.choose(self.library, name)
        self.library.search("The first search compiles the model.")
        return model

    def _video_finder(self) -> Callable[[str], str | None]:
        """Gives the id of the video that a label names, as training would find it."""
        ids = {shown(video.path): video.id for video in (self.library.videos() if self._opened else ())}
        spellings = functools.cache(lambda: VideoIds(ids, self.folder, strict=True))

        @functools.cache
        def find(name: str) -> str | None:
            with contextlib.suppress(CaemError):  # The name fits several videos.
                return ids.get(name) or ids.get(spellings().find(name) or "")
            return None

        return find


def _described(video: IndexedVideo) -> schemas.Video:
    return schemas.Video(id=video.id, path=shown(video.path), duration=video.duration)


def _span(start: float, end: float, duration: float) -> tuple[float, float]:
    """Cut to the video, in hundredths of a second."""
    if start >= duration:
        raise CaemError(f"The span starts at {start:g} s, and the video ends at {duration:g} s. Give an earlier start.")
    if (span := (round(start, 2), round(min(end, duration), 2)))[0] >= span[1]:
        raise CaemError(f"A span must end after it starts, unlike {start:g} to {end:g} s.")
    return abs(span[0]), span[1]  # JSON allows -0.0.


def _sentence(query: str) -> str:
    query = " ".join(query.replace("\ufeff", "").split())
    if not any(map(str.isalnum, query)) or "Cc" in map(unicodedata.category, query):
        raise CaemError("A label needs a sentence that describes the moment, in words and without control characters.")
    return query
