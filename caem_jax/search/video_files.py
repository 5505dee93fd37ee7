"""Finds the video files under a folder, and tells them apart by their content."""

import collections
import hashlib
import logging
import os

from caem_jax import files
from caem_jax.errors import CaemError, some_of
from caem_jax.readers.fields import VIDEO_SUFFIXES

logger = logging.getLogger(__name__)


def videos_under(folder: files.PathLike, skip: files.PathLike | None = None) -> list[str]:
    """Paths relative to the folder, in order. Hidden entries and the folder `skip` are left out.

    Links are followed, but no folder is read twice, so a loop ends.
    """
    found = []
    seen = {os.path.realpath(skip)} if skip else set()
    waiting = collections.deque([("", os.fspath(folder))])
    while waiting:
        prefix, path = waiting.popleft()
        real = os.path.realpath(path)
        if real in seen:
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError as error:
            if not prefix:
                raise
            logger.warning("%s is skipped: %s.", path, error.strerror)
            continue
        for entry in (entry for entry in entries if not entry.name.startswith((".", "~$"))):
            if os.path.isdir(entry):
                # Links wait, so that a folder is known by its own name where it has one.
                add = waiting.append if entry.is_symlink() else waiting.appendleft
                add((f"{prefix}{entry.name}/", entry.path))
            elif entry.name.lower().endswith(VIDEO_SUFFIXES) and os.path.isfile(entry):
                found.append(prefix + entry.name)
    return sorted(found)


def no_videos(path: files.PathLike) -> CaemError:
    return CaemError(f"{path} holds no video. Give files that end in {some_of(VIDEO_SUFFIXES)}.")


def checksum(path: files.PathLike) -> str:
    with files.absolute(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]


def videos_folder(folder: files.PathLike) -> files.Path:
    """The real path of a local folder, or a `CaemError`."""
    path = files.absolute(folder)
    if not os.path.isdir(path):
        raise CaemError(f"{path} is not a folder on this machine. Give the folder that holds the videos.")
    return files.Path(os.path.realpath(path))


def refuse_inside(folder: files.Path, output: files.PathLike, what: str) -> None:
    if os.path.commonpath([folder, os.path.realpath(files.absolute(output))]) == os.fspath(folder):
        raise CaemError(f"The {what} {output} is in {folder}, which is never written to. Give a place outside it.")
