"""The user's file of labels, which spreadsheets, other tabs and other servers may be editing too."""

import contextlib
import os
import stat
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from caem_jax import files
from caem_jax.errors import CaemError, argument
from caem_jax.readers.sheet import Sheet, SheetOptions
from caem_jax.web import state_folder
from caem_jax.web.labels.footage import FootageLinks, VideoSnapshot
from caem_jax.web.labels.history import History, JsonFile
from caem_jax.web.labels.ledger import Ledger
from caem_jax.web.schemas import Conflict, NotReady, ReadOnly

MAX_FILE_BYTES = 32 << 20
_ATTEMPTS = 5

Outcome = TypeVar("Outcome")


class _ChangedMeanwhile(Exception):
    pass


class LabelFile:
    """The labels on disk. Each use reads the file anew, and a change is on the disk when its call returns.

    Attributes:
        path: The CSV file. It is made with the first label.
        workdir: The folder beside it for the history, the footage's checksums, and what is trained on these labels.
    """

    def __init__(self, path: files.PathLike, options: SheetOptions | None = None) -> None:
        if files.is_remote(path):
            raise CaemError(f"{path} is in a bucket. Give a local file as {argument('labels')}.")
        self.path = files.resolved(path)
        self.workdir = self.path.with_name(self.path.name + ".caem")
        self._options = options or SheetOptions()
        self._history = JsonFile(self.workdir / "history.json", History)
        self._links = JsonFile(self.workdir / "footage.json", FootageLinks)
        self._drive = _Drive(self.path)
        self._lock = threading.Lock()
        self._sheet: Sheet | None = None
        self._access: object = None

    def read(self, videos: VideoSnapshot) -> Ledger:
        """Labels that have no footage yet adopt the video that they name."""
        with self._lock:
            ledger = self._open(videos)
            if ledger.links != self._links.read():
                self._links.hold(ledger.links)
                with contextlib.suppress(OSError), self._among_servers():
                    ledger = self._open(videos)
                    self._links.write(ledger.links)
                ledger = self._open(videos)  # With links of its own, so that a trial change leaves the stored ones.
            self._share_like_the_file()
        return ledger

    def change(self, videos: VideoSnapshot, action: Callable[[Ledger], Outcome]) -> Outcome:
        """A spreadsheet takes no lock, so the action is taken again if the file has changed in the meantime."""
        if reason := self.why_read_only():
            raise ReadOnly(reason)
        with self._lock, self._among_servers():
            for _ in range(_ATTEMPTS):
                ledger = self._open(videos)
                before = ledger.sheet
                result = action(ledger)
                with contextlib.suppress(_ChangedMeanwhile):
                    self._store(ledger, before)
                    return result
        raise Conflict(f"Another program keeps writing {self.path}. Try again when it has finished.")

    def version(self) -> str:
        """Differs after every change, by whatever program."""
        return files.digest([files.signature(path) for path in (self.path, self._history.path) if path.exists()])

    def why_read_only(self) -> str | None:
        if reason := self._drive.why_away():
            return reason
        folder = next(parent for parent in self.path.parents if parent.exists())
        for place in (self.path, folder):
            # The owner's wish counts even for root, whom os.access allows everything.
            if place.exists() and not (os.access(place, os.W_OK) and os.stat(place).st_mode & 0o222):
                return (
                    f"{place} is read-only, so labels cannot be saved. Make it writable, or give another "
                    f"{argument('labels')}."
                )
        return None

    def warnings(self) -> list[str]:
        damaged = [
            f"{path.name.partition('.')[0]}.json was damaged, and has been begun anew. The labels are whole. "
            f"The old one is kept as {path}; delete that to end this warning."
            for path in sorted(self.workdir.glob("*.damaged"))
        ]
        return [*filter(None, [self.why_read_only()]), *damaged]

    def require_drive(self) -> None:
        if reason := self._drive.why_away():
            raise NotReady(reason)

    def _open(self, videos: VideoSnapshot) -> Ledger:
        self.require_drive()
        content = self._content()
        links = self._links.read()
        if self._sheet is None or self._sheet.content != content:
            checksum, encoding = links.read_as
            encoding = self._options.encoding or (encoding if checksum == files.digest_bytes(content) else "")
            self._sheet = Sheet(self.path, content, self._options._replace(encoding=encoding), self._sheet)
        return Ledger(self._sheet, self._history.read(), links, videos)

    def _content(self) -> bytes:
        if not self.path.exists():
            return b""
        if not os.path.isfile(self.path) or files.size(self.path) > MAX_FILE_BYTES:
            raise CaemError(
                f"{self.path} is not a file of up to {MAX_FILE_BYTES >> 20} MB. Give another {argument('labels')}."
            )
        return self.path.read_bytes()

    def _store(self, ledger: Ledger, before: Sheet) -> None:
        """The history comes first, so that a kill between the writes loses nothing."""
        history = self._history.read()
        links = self._links.read()
        after = ledger.sheet
        ledger.links.read_as = (files.digest_bytes(after.content), after.encoding)
        try:
            self._links.write(ledger.links)
            self._history.write(ledger.history)
            if after is not before:
                self._replace(before.content, after.content)
        except (OSError, _ChangedMeanwhile):
            with contextlib.suppress(OSError):
                self._history.write(history)
                self._links.write(links)
            raise
        self._sheet = after

    def _replace(self, before: bytes, after: bytes) -> None:
        with files.atomic_file(self.path, private=self.path.exists()) as partial:
            with open(partial, "wb") as file:
                file.write(after)
                file.flush()
                os.fsync(file.fileno())  # The slow part, so it goes before the last look at the file.
            if self.path.exists():
                files.copy_access(self.path, partial)
            if self._content() != before:
                raise _ChangedMeanwhile

    @contextlib.contextmanager
    def _among_servers(self) -> Iterator[None]:
        with files.locked(self.workdir / ".labels.lock"):
            try:
                yield
            finally:
                self._access = None
                self._share_like_the_file()

    def _share_like_the_file(self) -> None:
        """Whoever can use the labels can use their history, and nobody else. A model also holds rows of the videos."""
        with contextlib.suppress(OSError):
            status = os.stat(self.path)
            access = (status.st_mode, status.st_uid, status.st_gid)
            if self._access == access:
                return
            for path in (self.workdir, *self.workdir.iterdir()):
                if os.path.islink(path):
                    continue
                if path != self.workdir and path.is_dir():
                    files.make_private(path)
                    continue
                files.copy_access(self.path, path)
                mode = stat.S_IMODE(os.stat(path).st_mode) & status.st_mode & 0o666 | 0o600
                with contextlib.suppress(PermissionError):
                    os.chmod(path, mode | (mode & 0o444) >> 2 if path.is_dir() else mode)
            self._access = access


class _Drive:
    """Tells a file whose drive is away from one that is new. An empty mount point looks like any empty folder."""

    def __init__(self, path: files.Path) -> None:
        self._path = path
        self._note = state_folder() / "drives" / files.digest(os.fspath(path))
        self._folder: object = None

    def why_away(self) -> str | None:
        parent = self._path.parent
        folder = os.stat(parent)[1:3] if parent.exists() else None  # its inode and its device
        mount = os.fsencode(next(place for place in self._path.parents if os.path.ismount(place)))
        noted = self._note.read_bytes() if self._note.exists() else b"/"
        if self._path.exists() and noted != mount:
            with contextlib.suppress(OSError):
                files.write_bytes(self._note, mount, private=True)
        elif not self._path.exists() and (len(noted) > len(mount) or self._folder not in (None, folder)):
            return (
                f"{self._path} cannot be reached, since its drive is not mounted or its folder has moved. Nothing "
                "can be saved until it is back. To begin anew there, create an empty file of that name."
            )
        self._folder = folder
        return None
