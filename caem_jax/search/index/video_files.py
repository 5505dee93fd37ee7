"""Finds the video files under a folder, and tells them apart by their content."""

import collections
import hashlib
import logging
import mimetypes
import os
from collections.abc import Iterable

from caem_jax import files
from caem_jax.errors import CaemError, some_of
from caem_jax.readers.fields import SOUND_SUFFIXES, VIDEO_SUFFIXES
from caem_jax.video import subtitles
from caem_jax.video.source import BrokenVideo, UnreadableFile, has_moving_picture

logger = logging.getLogger(__name__)

# Where network drives and other systems keep previews, snapshots and deleted files.
_SYSTEM_FOLDERS = {"@eadir", "@recycle", "@recently-snapshot", "@__thumb", "#recycle", "#snapshot", "$recycle.bin"}
_SYSTEM_FOLDERS |= {"recycler", "system volume information", "network trash folder", "lost+found", "__macosx"}
_NO_VIDEO = ("image/", "audio/", "text/", "font/")
_MAY_MOVE = ".gif"
_LARGE_FILE = 10**7  # bytes


def is_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def is_media_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES + SOUND_SUFFIXES)


def videos_under(folder: files.PathLike) -> list[str]:
    """The relative paths of a folder's videos and files of sound, or the name of a single one."""
    names = [os.path.basename(folder)] if os.path.isfile(folder) else names_under(folder)
    return [name for name in names if is_media_name(name)]


def names_under(folder: files.PathLike, skip: files.PathLike | None = None) -> list[str]:
    """The paths of all files, relative to the folder and in order, but for hidden ones, a system's and those in `skip`.

    Links are followed, but no folder is read twice, so a loop ends.
    """
    if files.is_remote(folder):
        return _in_bucket(files.absolute(folder))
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
        for entry in (entry for entry in entries if _is_the_users(entry.name)):
            if os.path.isdir(entry):
                # Links wait, so that a folder is known by its own name where it has one.
                add = waiting.append if entry.is_symlink() else waiting.appendleft
                add((f"{prefix}{entry.name}/", entry.path))
            elif os.path.isfile(entry):
                found.append(prefix + entry.name)
    return sorted(found)


def _is_the_users(name: str) -> bool:
    return not name.startswith((".", "~$")) and name.lower() not in _SYSTEM_FOLDERS


def _in_bucket(folder: files.Path) -> list[str]:
    names = []
    for entry in (entry for entry in files.visible_files(folder) if _is_the_users(entry.name)):
        is_folder = not is_video_name(entry.name) and entry.is_dir()
        names += [f"{entry.name}/{name}" for name in _in_bucket(entry)] if is_folder else [entry.name]
    return names


def with_subtitles(folder: files.Path, names: Iterable[str]) -> list[files.Path]:
    """These videos of the folder, and their subtitle files."""
    videos = {folder / name for name in names}
    found = list(videos)
    for parent in {video.parent for video in videos}:
        for name, beside in subtitles.files_by_video(parent).items():
            found += map(files.Path, beside if parent / name in videos else ())
    return found


def may_be_video(name: str) -> bool:
    """Whether its ending leaves that open."""
    return name.lower().endswith(_MAY_MOVE) or not (mimetypes.guess_type(name)[0] or "").startswith(_NO_VIDEO)


def why_left_out(path: str) -> str:
    """What to tell of a file without a video's ending, or "" if it is no video."""
    try:
        if not has_moving_picture(path):
            return ""
    except UnreadableFile:
        raise
    except BrokenVideo:
        kind = mimetypes.guess_type(path)[0] or ""
        is_suspect = kind.startswith("video/") or (not kind and files.size(files.absolute(path)) > _LARGE_FILE)
        return f"{path} is of a kind that cannot be decoded. If it is a video, convert it to MP4." if is_suspect else ""
    return f"{path} seems to be a video, but has no video's ending. To have it indexed, add .mp4 to its name."


def stamp_of(path: files.PathLike) -> str:
    """The size and the date. A new mode, a new owner or a remounted drive changes neither, and no content."""
    if files.is_remote(path):
        return "{} {}".format(*files.signature(files.absolute(path))[1:3])
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns}"


def no_videos(path: files.PathLike) -> CaemError:
    return CaemError(f"{path} holds no video. Give files that end in {some_of(VIDEO_SUFFIXES)}.")


def checksum(path: files.PathLike) -> str:
    with files.absolute(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]


def videos_path(given: files.PathLike) -> files.Path:
    """The real path of a local folder, or a single video in its real folder, or a `CaemError`."""
    path = files.absolute(given)
    if os.path.isfile(path):
        if not is_media_name(path.name):
            raise no_videos(path)
        return files.Path(os.path.realpath(path.parent)) / path.name  # Its subtitles lie beside a link, not its target.
    if not os.path.isdir(path):
        raise CaemError(f"{path} is not a folder or a file on this machine. Give the folder that holds the videos.")
    return files.Path(os.path.realpath(path))


def folder_of(videos: files.Path) -> files.Path:
    return videos.parent if os.path.isfile(videos) else videos


def refuse_inside(folder: files.Path, output: files.PathLike, what: str) -> None:
    if os.path.commonpath([folder, os.path.realpath(files.absolute(output))]) == os.fspath(folder):
        raise CaemError(f"The {what} {output} is in {folder}, which is never written to. Give a place outside it.")
