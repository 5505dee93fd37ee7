"""The videos of one folder that can be searched now, as the catalogue has them."""

import dataclasses
import os
import threading
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.errors import CaemError, quoted
from caem_jax.search.index.narrowing import VideoFilter
from caem_jax.search.index.store import IndexStore, StoredRows
from caem_jax.search.index.video_files import stamp_of

_ID_LENGTH = 16


@dataclasses.dataclass(frozen=True)
class IndexedVideo:
    """A video that can be searched.

    Attributes:
        id: From the file's content, so it survives a move or a new name. Copies of one file share it.
        path: Relative to the folder, as in "day1/cam.mp4".
        duration: In seconds.
        has_picture: False for a file of sound alone, which is searched by its speech.
    """

    id: str
    path: str
    duration: float
    has_picture: bool = True


class ReadyVideo(NamedTuple):
    """An indexed video with its file and its rows."""

    video: IndexedVideo
    file: str
    stamp: str
    checksum: str
    content: StoredRows

    def is_there(self) -> bool:
        try:
            now = stamp_of(self.file)
        except OSError:
            return False
        return now == self.stamp and self.content.exists()


class ReadyVideos:
    """A folder's searchable videos, read again whenever the catalogue has changed. Threads may share one."""

    def __init__(self, folder: files.Path, store: IndexStore, narrowing: VideoFilter | None = None) -> None:
        self.narrowing = narrowing or VideoFilter()
        self.folder = os.fspath(folder)
        self._store = store
        self._lock = threading.Lock()
        self._version: Any = None
        self._videos: list[ReadyVideo] = []
        self._distinct: list[ReadyVideo] = []
        self._by_name: dict[str, list[ReadyVideo]] = {}  # by id, and by path

    def all(self) -> list[ReadyVideo]:
        """In the order of their paths."""
        with self._lock:
            version = self._store.version()
            if version != self._version:
                self._read()
                self._version = version
            return self._videos

    def distinct(self) -> list[ReadyVideo]:
        """One of each set of identical copies."""
        self.all()
        return self._distinct

    def find(self, video: str) -> ReadyVideo:
        """By its id or its path. Of several copies, it is one that is still there."""
        self.all()
        copies = self._by_name.get(video)
        if not copies:
            raise CaemError(f"No indexed video in {self.folder} has the id or path {quoted(video)}. Search again.")
        return next((copy for copy in copies if copy.is_there()), copies[0])

    def narrowed(self, **given: Any) -> list[ReadyVideo]:
        narrowing = VideoFilter.of(**given)
        ready = self.all()
        if not narrowing:
            return ready
        paths = set(narrowing.admitted((video.video.path for video in ready), self.folder, self._store))
        return [video for video in ready if video.video.path in paths]

    def rows(self, video: str) -> Float[np.ndarray, "rows width"]:
        ready = self.find(video)
        if not ready.video.has_picture:
            raise CaemError(f"{ready.video.path} has sound and no picture. Search what is said in it, or give a video.")
        return ready.content.rows

    def file(self, video: str) -> files.Path:
        ready = self.find(video)
        if not ready.is_there():
            raise CaemError(f"{ready.video.path} has gone or changed since it was indexed. Index again.")
        return files.Path(ready.file)

    def _read(self) -> None:
        entries = self._store.entries(self.folder)
        if self.narrowing:
            entries = {path: entries[path] for path in self.narrowing.admitted(entries, self.folder, self._store)}
        contents = self._store.contents(entry.checksum for entry in entries.values() if entry.checksum)
        videos = []
        by_name: dict[str, list[ReadyVideo]] = {}
        for path, (stamp, checksum, _) in entries.items():
            if checksum and checksum in contents:
                content = contents[checksum]
                has_picture = len(content.summary) > 1 or bool(content.summary.any())  # Sound has one row, of zeros.
                video = IndexedVideo(checksum[:_ID_LENGTH], path, content.duration, has_picture)
                videos.append(ReadyVideo(video, os.path.join(self.folder, path), stamp, checksum, content))
                for name in (video.id, path):
                    by_name.setdefault(name, []).append(videos[-1])
        self._videos = videos
        self._by_name = by_name
        self._distinct = [video for video in videos if by_name[video.video.id][0] is video]
