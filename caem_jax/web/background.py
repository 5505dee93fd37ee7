"""Work that no request waits for: keeping the index up to date, and making previews."""

import concurrent.futures
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.search.index.indexing import Update
from caem_jax.search.index.progress import Progress
from caem_jax.search.library import VideoLibrary
from caem_jax.search.query.matches import Match
from caem_jax.web.labels.footage import VideoSnapshot
from caem_jax.web.schemas import Indexing, message_of

logger = logging.getLogger(__name__)

RESCAN_SECONDS = 60
LONGEST_FILL_SECONDS = 600


class BackgroundIndexer:
    """Keeps a library's index up to date on threads of its own."""

    def __init__(
        self, library: VideoLibrary, on_settled: Callable[[VideoSnapshot], object], transcribes: bool = False
    ) -> None:
        """`on_settled` is called after each look at the whole folder."""
        self._library = library
        self._on_settled = on_settled
        self._transcribes = transcribes
        self._unheard: dict[str, str] = {}
        self._transcription_error: str | None = None
        self._status = Indexing(state="indexing")
        self._progress = Progress()
        self._is_filling_in = False
        self._videos: tuple[object, VideoSnapshot] = (None, VideoSnapshot())
        self._wake = threading.Event()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="indexer", daemon=True)
        self._thread.start()
        self._to_fill: queue.SimpleQueue[Sequence[Match]] = queue.SimpleQueue()
        self._filler = threading.Thread(target=self._fill, name="filler", daemon=True)
        self._filler.start()

    def fill_in_first(self, matches: Sequence[Match]) -> None:
        self._to_fill.put(matches)

    def version(self, videos: VideoSnapshot) -> str:
        return files.digest(
            [videos.version, self._library.updater.encoded_share(), self._library.updater.text_version()]
        )

    def transcribe(self, is_wanted: bool) -> None:
        self._transcribes = is_wanted
        self._unheard = {}
        self._transcription_error = None
        self.look_again()

    def look_again(self) -> None:
        self._status = self._status.model_copy(update={"state": "indexing"})
        self._wake.set()

    def close(self) -> None:
        self._stop.set()
        self._wake.set()
        self._to_fill.put([])
        self._thread.join(30)
        self._filler.join(30)

    def videos(self, settled: bool = False) -> VideoSnapshot:
        is_idle = self._status.state == "ready" and not self._progress.files_total
        settled = settled or is_idle or self._is_filling_in
        indexed = self._library.videos()
        key, videos = self._videos
        if key != (indexed, settled):
            videos = VideoSnapshot(indexed, settled, self._is_there)
            self._videos = ((indexed, settled), videos)
        return videos

    def _is_there(self, path: str) -> bool:
        try:
            return bool(self._library.file(path))
        except CaemError:
            return False

    def status(self) -> Indexing:
        status = self._status
        progress = self._progress
        videos = self.videos()
        values: dict[str, Any] = {
            "videos": len(videos.all),
            "seconds": sum(video.duration for video in videos.all),
            "version": self.version(videos),
            "first_pass": not self._is_filling_in,
            "work": progress.work,
            "with_text": self._library.updater.count_with_text(),
            "untranscribed": len(self._library.untranscribed()),
            "transcribing": self._transcribes,
            "transcription_error": self._transcription_error,
        }
        if not progress.files_total:
            return status.model_copy(update=values)
        return Indexing(
            **values,
            state="indexing",
            files_done=progress.files_done,
            files_total=progress.files_total,
            fraction=min(progress.seconds_done / (progress.seconds_total or 1), 1),
            current=progress.current,
            seconds_left=progress.seconds_left,
            problems=list(progress.broken),
        )

    def _run(self) -> None:
        while not self._stop.is_set():
            self._wake.clear()
            status = self._update()
            if not self._wake.is_set():  # Otherwise another look is owed, and the state must not say ready.
                self._status = status
            self._progress = Progress()
            self._wake.wait(RESCAN_SECONDS)

    def _note(self, progress: Progress) -> None:
        self._progress = progress

    def _fill_all(self) -> Update:
        """It makes way for another look at the folder, so that a new video does not wait for hours."""
        pause = threading.Event()
        until = time.monotonic() + LONGEST_FILL_SECONDS

        def note(progress: Progress) -> None:
            self._progress = progress
            if self._wake.is_set() or time.monotonic() > until:
                self._wake.set()
                pause.set()

        self._is_filling_in = True
        try:
            if self._transcribes:
                self._transcribe(note, pause)
            return Update() if pause.is_set() else self._library.update(note, pause)
        finally:
            self._is_filling_in = False

    def _transcribe(self, note: Callable[[Progress], None], pause: threading.Event) -> None:
        try:
            self._unheard = self._library.transcribe(note, pause)
        except CaemError as error:  # The model cannot be had. The picture is still filled in.
            self._transcribes = False
            self._transcription_error = message_of(error)

    def _fill(self) -> None:
        while not self._stop.is_set():
            matches = self._to_fill.get()
            if self._to_fill.empty():  # Only the latest search counts.
                with contextlib.suppress(CaemError, OSError):  # The full pass meets the same fault, and shows it.
                    self._library.fill_in(matches)

    def _update(self) -> Indexing:
        try:
            update = self._library.update(self._note, self._stop, quick=True)
            if not (update.busy or self._stop.is_set()):
                self._on_settled(self.videos(settled=True))
                update = self._fill_all()
        except Exception as error:  # What is indexed can still be searched, and the next round tries again.
            if [message_of(error)] != self._status.problems:
                logger.error("%s", message_of(error), exc_info=not isinstance(error, CaemError | OSError))
            return Indexing(state="failed", problems=[message_of(error)])
        problems = list((update.broken | self._unheard).values())
        wordless = [video.path for video in self._library.wordless()]
        return Indexing(state="elsewhere" if update.busy else "ready", problems=problems, wordless=wordless)


class Previews:
    """Makes each video's preview once, on a thread of its own."""

    def __init__(self, make: Callable[[str], files.Path]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._jobs: dict[str, concurrent.futures.Future[files.Path]] = {}

    def wait_for(self, video: str, seconds: float) -> files.Path | None:
        """The file to play, or None if it is still being made after so long."""
        with self._lock:
            job = self._jobs.get(video)
            if job is None:
                job = self._jobs[video] = concurrent.futures.Future()
                # Not an executor: its threads would keep the process alive until a long video is done.
                threading.Thread(target=self._run, args=(video, job), name="preview", daemon=True).start()
        if not concurrent.futures.wait([job], seconds).done:
            return None
        with self._lock:
            self._jobs.pop(video, None)
        return job.result()

    def _run(self, video: str, job: concurrent.futures.Future[files.Path]) -> None:
        try:
            job.set_result(self._make(video))
        except Exception as error:
            job.set_exception(error)
