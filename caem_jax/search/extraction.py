"""Extracts a folder of videos into one HDF5 file, and resumes where it stopped."""

import contextlib
import functools
import json
import logging
import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import h5py
import numpy as np
from tqdm import tqdm

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.readers.fields import VIDEO_SUFFIXES
from caem_jax.search.video_files import checksum, no_videos, videos_under
from caem_jax.storage.outputs import FEATURES
from caem_jax.video.source import BrokenVideo

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from caem_jax.encoders.extractor import Extractor


FORMAT_VERSION = 1
RowsAndDuration = tuple[np.ndarray, float]


class Extraction(NamedTuple):
    extracted: list[str]
    kept: list[str]
    broken: list[files.Path]


class _Origin(NamedTuple):
    checksum: str
    path: str  # empty in files of the first release


def find_videos(path: files.Path) -> dict[str, files.Path]:
    """One file, or the videos under a folder, by their ids."""
    if not path.exists():
        raise CaemError(f"There is no folder {path}. Give a folder of video files.")
    if not path.is_dir():
        folder = path.parent
        names = [path.name] if path.suffix.lower() in VIDEO_SUFFIXES else []
    else:
        in_bucket = files.is_remote(path)
        folder = path
        names = _in_bucket(path) if in_bucket else videos_under(path)
    if not names:
        raise no_videos(path)
    return {video: folder / name for video, name in video_ids(names).items()}


def _in_bucket(folder: files.Path) -> list[str]:
    names = []
    for entry in files.visible_files(folder):
        if entry.suffix.lower() in VIDEO_SUFFIXES:
            names.append(entry.name)
        elif entry.is_dir():
            names += [f"{entry.name}/{name}" for name in _in_bucket(entry)]
    return names


def video_ids(relative_paths: Iterable[str]) -> dict[str, str]:
    """Each path by its id in a feature file: `day1/cam.mp4` is `day1/cam`."""
    found: dict[str, str] = {}
    for path in relative_paths:
        video = os.fsencode(posixpath.splitext(path)[0]).decode(errors="backslashreplace")
        if found.setdefault(video, path) != path:
            raise CaemError(f"{found[video]} and {path} would both be the video {video!r}. Rename one.")
    _refuse_nested(found)
    return found


def _refuse_nested(videos: Collection[str]) -> None:
    """In HDF5, one name cannot be both a video and a group of videos."""
    for video in videos:
        folder = video
        while folder := posixpath.dirname(folder):
            if folder in videos:
                raise CaemError(f"{folder!r} is the name of a video, and of the folder of {video!r}. Rename one.")


def new_feature_file(path: files.PathLike, extractor: dict[str, Any]) -> h5py.File:
    file = h5py.File(os.fspath(path), "w")
    file.attrs.update(caem_extractor=json.dumps(extractor), format_version=FORMAT_VERSION)
    return file


def add_video(file: h5py.File, video: str, features: RowsAndDuration, source: files.PathLike, mark: str) -> None:
    """`mark` is the checksum of the file `source`."""
    attributes = {"duration": features[1], "source_sha256": mark, "source_path": np.bytes_(os.fsencode(source))}
    file.create_dataset(video, data=features[0]).attrs.update(attributes)


def _origins(path: files.Path, extractor: "Extractor") -> dict[str, _Origin]:
    """The videos that an earlier output holds."""
    from caem_jax.encoders.extractor import same_rows

    found: dict[str, _Origin] = {}

    def note(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            found[name] = _Origin(node.attrs.get("source_sha256", ""), os.fsdecode(node.attrs.get("source_path", b"")))

    if not path.exists():
        return found
    try:
        with h5py.File(os.fspath(path), "r") as file:
            made_by = json.loads(file.attrs.get("caem_extractor", "null"))
            if not same_rows(made_by, extractor.description) or file.attrs["format_version"] > FORMAT_VERSION:
                raise CaemError(f"{path} holds features of another extractor ({made_by}). Choose a new --output.")
            file.visititems(note)
    except OSError as error:
        raise CaemError(f"{path} exists, and is no whole HDF5 file. Remove it, or choose a new --output.") from error
    return found


def _refuse_namesakes(
    videos: Mapping[str, files.Path], held: Mapping[str, _Origin], mark_of: Callable[[str], str], output: files.Path
) -> None:
    """A video's rows may be replaced by those of its changed file, never by those of another folder's file."""
    marks = {}
    for video in videos.keys() & held.keys():
        with contextlib.suppress(OSError):  # It is named as broken when its turn comes.
            marks[video] = mark_of(video)
    changed = sorted(video for video, mark in marks.items() if mark != held[video].checksum)
    for video in changed:
        before = held[video].path
        now = os.fspath(videos[video])
        # Where the earlier file is gone or was not recorded, the unchanged videos show that this is its folder.
        has_moved = not os.path.exists(before) and len(changed) < len(marks)
        if os.path.realpath(before) != os.path.realpath(now) and not has_moved:
            raise CaemError(
                f"{output} already holds a video {video!r}, from {before or 'another file'}, and {now} differs from "
                "it. Extract the folder above both, so that their ids differ, or choose a new --output."
            )


def extract_videos(
    videos: Mapping[str, files.Path],
    output: files.Path,
    extractor: "Extractor",
    known_rows: Callable[[str], RowsAndDuration | None] = lambda _: None,
    overwrite: bool = False,
) -> Extraction:
    """Each finished video is saved on its own at once, and all are joined into `output` at the end.

    `known_rows` is asked for each file by its checksum, and what it gives is not encoded again. With `overwrite`, an
    `output` that holds no extracted features is replaced.
    """
    if files.is_remote(output):
        raise CaemError(f"{output} is in a bucket. Extract to a local file, and copy that.")
    folder = output.with_name(output.name + ".parts")
    result = Extraction([], [], [])
    parts = {video: folder / f"{video}.hdf5" for video in videos}
    mark_of = functools.cache(lambda video: checksum(videos[video]))
    with files.locked(output.with_name(f".{output.name}.lock"), f"Another process is writing {output}. Wait for it."):
        done = {} if overwrite and not FEATURES.wrote(output) else _origins(output, extractor)
        resumed = {video: origin for part in parts.values() for video, origin in _origins(part, extractor).items()}
        _refuse_nested(done.keys() | videos.keys())
        _refuse_namesakes(videos, resumed | done, mark_of, output)
        sources = dict.fromkeys(done, output)
        with tqdm(desc="Extracting", unit=" frames", disable=None) as bar:
            for number, (video, path) in enumerate(videos.items(), 1):
                bar.set_description(f"Extracting {number}/{len(videos)}")
                try:
                    mark = mark_of(video)
                    is_done, is_resumed = (video in held and held[video].checksum == mark for held in (done, resumed))
                    is_new = not is_done and not is_resumed
                    features = known_rows(mark) or extractor.features(path, bar.update) if is_new else None
                except (BrokenVideo, OSError) as error:
                    logger.warning("%s", error)
                    result.broken.append(path)
                    continue
                if features:
                    with files.atomic_file(parts[video]) as partial:  # noqa: SIM117
                        with new_feature_file(partial, extractor.description) as file:
                            add_video(file, video, features, path, mark)
                    logger.info("%s: %d rows for %.1f s", video, len(features[0]), features[1])
                if not is_done:
                    sources[video] = parts[video]
                (result.extracted if features else result.kept).append(video)
        if not sources:
            raise CaemError(
                f"None of the {len(videos)} videos could be decoded, so nothing was written. Check the files."
            )
        with files.atomic_file(output) as partial, new_feature_file(partial, extractor.description) as file:
            for video, source in sources.items():
                with h5py.File(os.fspath(source), "r") as held:
                    held.copy(video, file, name=video)
        _remove_parts(parts.values(), folder)
    return result


def _remove_parts(parts: Iterable[files.Path], folder: files.Path) -> None:
    """Only our own files go, and the folders that this leaves empty."""
    for part in parts:
        part.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            while part != folder:
                part = part.parent
                os.rmdir(part)
