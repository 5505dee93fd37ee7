"""Which of a folder's videos count: by their folders, their names and their dates."""

import contextlib
import dataclasses
import datetime
import fnmatch
import os
from collections.abc import Iterable, Sequence

from caem_jax import files
from caem_jax.errors import CaemError, argument, quoted
from caem_jax.search.index.store import IndexStore
from caem_jax.search.index.video_files import stamp_of
from caem_jax.video.source import recorded_at

Globs = str | Sequence[str] | None
Date = str | datetime.date | None


@dataclasses.dataclass(frozen=True)
class VideoFilter:
    """A video counts if it passes every test that is set. Dates are as a clock on the wall shows them."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    after: str = ""
    before: str = ""
    file: str = ""

    @classmethod
    def of(cls, include: Globs = None, exclude: Globs = None, after: Date = None, before: Date = None) -> "VideoFilter":
        narrowing = cls(_globs(include), _globs(exclude), _date(after, "after"), _date(before, "before"))
        if narrowing.after and narrowing.before and narrowing.after >= narrowing.before:
            raise CaemError(
                f"No video is both from {after} on and before {before}. Give a later date as {argument('before')}."
            )
        return narrowing

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def admitted(self, paths: Iterable[str], folder: str, store: IndexStore) -> list[str]:
        """Those of the paths in the folder that count."""
        named = [path for path in paths if self._admits_name(path)]
        if not (self.after or self.before):
            return named
        dates = _dates(named, folder, store)
        return [path for path, date in dates.items() if self.after <= date < (self.before or "9999")]

    def _admits_name(self, path: str) -> bool:
        if self.file and path != self.file:
            return False
        return (not self.include or _fits(path, self.include)) and not (self.exclude and _fits(path, self.exclude))


def _globs(given: Globs) -> tuple[str, ...]:
    globs = [given] if isinstance(given, str) else given or ()
    return tuple(files.folded(glob).removeprefix("./").rstrip("/") for glob in globs if glob)


def _fits(path: str, globs: Sequence[str]) -> bool:
    """A glob may fit the whole path, a folder above the video, or any one name in the path."""
    parts = files.folded(path).split("/")
    names = {*parts, *("/".join(parts[:count]) for count in range(2, len(parts) + 1))}
    return any(glob in names or any(fnmatch.fnmatchcase(name, glob) for name in names) for glob in globs)


def _date(given: Date, name: str) -> str:
    if not given:
        return ""
    try:
        moment = datetime.datetime.fromisoformat(str(given).strip())
    except ValueError:
        raise CaemError(
            f"{quoted(given)} is no date. Write {argument(name)} as 2024-05-31 or 2024-05-31T18:00."
        ) from None
    return (moment.astimezone().replace(tzinfo=None) if moment.tzinfo else moment).isoformat()


def _dates(paths: Sequence[str], folder: str, store: IndexStore) -> dict[str, str]:
    """Of the files that are there. Each is opened once, and the catalogue keeps its date until it changes."""
    with store.catalogue() as db:
        held = db.execute("SELECT path, stamp, date FROM dates WHERE folder = ?", [os.fsencode(folder)])
        known = {os.fsdecode(path): (stamp, date) for path, stamp, date in held}
    dates = {}
    new = []
    for path in paths:
        file = os.path.join(folder, path)
        check, date = known.get(path, ("", ""))
        with contextlib.suppress(OSError):
            stamp = stamp_of(file)
            if check != files.digest(
                [stamp, str(date)]
            ):  # The file has changed, or the catalogue has garbled its date.
                date = recorded_at(file).isoformat()
                new.append((os.fsencode(folder), os.fsencode(path), files.digest([stamp, date]), date))
            dates[path] = date
    if new:
        with store.catalogue() as db:
            db.executemany("REPLACE INTO dates VALUES (?, ?, ?, ?)", new)
    return dates
