"""Which footage a label belongs to, and what its row should call that footage. Footage is known by its checksum."""

import contextlib
import dataclasses
import functools
import posixpath
import unicodedata
from collections.abc import Callable, Collection, Iterable

from pydantic import BaseModel

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.files import shown
from caem_jax.readers.fields import VIDEO_SUFFIXES, VideoIds
from caem_jax.readers.sheet import Label, id_of
from caem_jax.search.index.ready import IndexedVideo


class VideoSnapshot:
    """The indexed videos at one moment.

    Args:
        videos: Each with the path that opens it.
        settled: Whether they are all that the folder holds. Until then, a video that is absent may only be late.
        is_there: Whether the file at a path is still the one that was indexed.
    """

    def __init__(
        self,
        videos: Iterable[IndexedVideo] = (),
        settled: bool = False,
        is_there: Callable[[str], bool] = lambda _: True,
    ) -> None:
        self.settled = settled
        self.all = list(videos)
        self.version = files.digest([vars(video) for video in self.all])
        self._files = {unicodedata.normalize("NFC", shown(video.path)): video for video in self.all}
        self._by_path = {path: dataclasses.replace(video, path=path) for path, video in self._files.items()}
        self._by_stem = {_stem(path): video for path, video in self._by_path.items()}
        self._is_there = is_there
        self.by_id = {video.id: video for video in reversed(self._by_path.values())}
        self.named = functools.cache(self._named)

    @functools.cached_property
    def _spellings(self) -> VideoIds:
        return VideoIds(self._by_path, "The videos", strict=True)

    def _named(self, name: str) -> IndexedVideo | None:
        """The video that training would take for this name."""
        if name in self._by_path or not self.settled:  # A name that fits loosely may yet fit another video better.
            return self._by_path.get(name) or self._by_stem.get(name)
        with contextlib.suppress(CaemError):  # The name fits several videos.
            return self._by_path.get(self._spellings.find(name) or "")
        return None

    def adopted_by(self, name: str) -> str | None:
        """Just after a start, the index may still list the camera card that was there before."""
        video = self.named(name)
        return video.id if video and self._is_there(self._files[video.path].path) else None

    def names(self, name: str, footage: str | None) -> bool:
        video = self.named(name)
        return video is not None and video.id == footage

    def is_in_the_way(self, name: str, footage: str, labelled: Collection[str | None]) -> bool:
        """Whether the name now stands for other footage, which has labels too. Training would mix the two."""
        video = self.named(name)
        return video is not None and video.id != footage and video.id in labelled

    def new_name(self, name: str, footage: str) -> str:
        """The footage's path, spelt like `name`. Footage that is absent gets a name that no video has."""
        stem = _stem(name)
        if footage not in self.by_id:
            return f"{stem} ({footage[:8]}){name[len(stem) :]}"
        path = self.by_id[footage].path
        return _stem(path) if name and name == stem and self.names(_stem(path), footage) else path


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0] if name.lower().endswith(VIDEO_SUFFIXES) else name


class FootageLinks(BaseModel):
    """What footage.json holds.

    Attributes:
        labels: The footage of every label that the file has ever had, so that an older copy of it is understood too.
        names: For each name now in the file, its footage and the path where that lay. A row that is typed or edited
            in a spreadsheet joins the others of its name.
        read_as: The file's checksum and its encoding. A change made here must not sway the next guess.
    """

    format_version: int = 1
    labels: dict[str, str] = {}
    names: dict[str, tuple[str, str]] = {}
    read_as: tuple[str, str] = ("", "")

    def footage(self, label: Label) -> str | None:
        return self.labels.get(id_of(label))

    def adopt(self, labels: Iterable[Label], videos: VideoSnapshot) -> None:
        """Gives footage to the labels that have none yet."""
        adopted_by = functools.cache(videos.adopted_by)
        for label in labels:
            if id_of(label) not in self.labels:
                footage = self.names[label.video][0] if label.video in self.names else adopted_by(label.video)
                if footage:
                    self.labels[id_of(label)] = footage

    def note_names(self, labels: Iterable[Label], videos: VideoSnapshot) -> None:
        names = {}
        for name, footage in {label.video: self.footage(label) for label in labels}.items():
            if name in self.names and self.names[name][0] == footage:
                names[name] = self.names[name]
            elif footage:
                video = videos.named(name)
                names[name] = (footage, video.path if video else name)
        self.names = names

    def has_moved(self, name: str, footage: str | None, videos: VideoSnapshot) -> bool:
        """The name alone does not tell, since "cam.mp4" still fits a video that went to "day1/cam.mp4"."""
        if footage not in videos.by_id:
            return False
        now = videos.named(name)
        return now is None or (now.id, now.path) != self.names.get(name, (footage, now.path)) or now.id != footage
