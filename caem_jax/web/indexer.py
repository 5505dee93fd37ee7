"""Keeps the index up to date in the background."""

import logging
import threading
from typing import Any

from caem_jax.errors import CaemError
from caem_jax.search.indexing import Progress
from caem_jax.search.library import VideoLibrary
from caem_jax.web.errors import message_of
from caem_jax.web.schemas import Indexing
from caem_jax.web.sheet import shown

logger = logging.getLogger(__name__)

RESCAN_SECONDS = 60


class BackgroundIndexer:
    def __init__(self, library: VideoLibrary) -> None:
        self._library, self._status, self._progress = library, Indexing(state="indexing"), Progress()
        self._wake, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="indexer", daemon=True)
        self._thread.start()

    def look_again(self) -> None:
        self._status = self._status.model_copy(update={"state": "indexing"})
        self._wake.set()

    def close(self) -> None:
        self._stop.set()
        self._wake.set()
        self._thread.join(30)

    def status(self) -> Indexing:
        status, progress, videos = self._status, self._progress, self._library.videos()
        values: dict[str, Any] = {"videos": len(videos), "seconds": sum(video.duration for video in videos)}
        if not progress.files_total:
            return status.model_copy(update=values)
        return Indexing(
            **values,
            state="indexing",
            files_done=progress.files_done,
            files_total=progress.files_total,
            fraction=min(progress.seconds_done / (progress.seconds_total or 1), 1),
            current=progress.current and shown(progress.current),
            seconds_left=progress.seconds_left,
            problems=status.problems,
        )

    def _run(self) -> None:
        while not self._stop.is_set():
            self._wake.clear()
            self._status = self._update()
            self._progress = Progress()
            self._wake.wait(RESCAN_SECONDS)

    def _update(self) -> Indexing:
        try:
            update = self._library.update(lambda progress: setattr(self, "_progress", progress), self._stop)
        except Exception as error:  # What is indexed can still be searched, and the next round tries again.
            if [message_of(error)] != self._status.problems:
                logger.error("%s", message_of(error), exc_info=not isinstance(error, CaemError | OSError))
            return Indexing(state="failed", problems=[message_of(error)])
        problems = [message_of(CaemError(problem)) for problem in update.broken.values()]
        return Indexing(state="elsewhere" if update.busy else "ready", problems=problems)
