"""Writes the rows of an index into one HDF5 file of features, beside those that the file already holds."""

import contextlib
import json
import logging
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from caem_jax import files
from caem_jax.encoders.extractor import SPEECH_KIND, same_rows
from caem_jax.errors import CaemError, argument
from caem_jax.readers.fields import SOUND_SUFFIXES
from caem_jax.search.index.indexing import Indexer
from caem_jax.search.index.ready import ReadyVideo, ReadyVideos
from caem_jax.search.index.video_files import checksum, is_media_name, is_video_name, names_under, no_videos, stamp_of
from caem_jax.storage.outputs import FEATURES

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Extraction(NamedTuple):
    """The videos that `extract` wrote, found in the file already, and could not read."""

    extracted: list[str]
    kept: list[str]
    broken: list[files.Path]


class _Origin(NamedTuple):
    checksum: str
    path: str  # empty in files of the first release
    is_whole: bool  # Up to version 0.3, a full disk could leave rows of zeros.


def find_videos(path: files.Path) -> tuple[files.Path, list[str]]:
    """A folder and all the files under it, or the folder of one file and its name."""
    if not path.exists():
        raise CaemError(f"There is no folder {path}. Give a folder of video files.")
    folder, names = (path, names_under(path)) if path.is_dir() else (path.parent, [path.name])
    if not any(map(is_media_name, names)):
        raise no_videos(path)
    return folder, names


def video_ids(relative_paths: Iterable[str]) -> dict[str, str]:
    """Each path by its id in a feature file: `day1/cam.mp4` is `day1/cam`."""
    found: dict[str, str] = {}
    for path in relative_paths:
        video = files.shown(posixpath.splitext(path)[0])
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


def write_features(
    output: files.PathLike,
    extractor: dict[str, Any],
    new: Mapping[str, ReadyVideo],
    held: Mapping[str, files.Path] | None = None,
) -> None:
    """The `new` videos, and any others from the files where they are `held`."""
    # Given a path, HDF5 puts writes off until a data set closes, where h5py swallows a full disk, or crashes.
    with files.atomic_local_file(output) as partial, open(partial, "w+b") as stream, h5py.File(stream, "w") as file:
        file.attrs.update(caem_extractor=json.dumps(extractor), format_version=FORMAT_VERSION)
        for video, ready in new.items():
            origin = {"source_sha256": ready.checksum, "source_path": np.bytes_(os.fsencode(ready.file))}
            file.create_dataset(video, data=ready.content.rows).attrs.update(duration=ready.video.duration, **origin)
        for video, place in (held or {}).items():
            if video not in new:
                with h5py.File(os.fspath(place), "r") as earlier:
                    earlier.copy(video, file, name=video)


@contextlib.contextmanager
def _held_by(output: files.Path, extractor: dict[str, Any], overwrite: bool) -> Iterator[dict[str, _Origin]]:
    """Locks it, and gives its videos. With `overwrite`, a file that holds no extracted features counts as empty."""
    with files.locked(output.with_name(f".{output.name}.lock"), f"Another process is writing {output}. Wait for it."):
        yield {} if overwrite and not FEATURES.wrote(output) else _origins(output, extractor)


def add_to_file(
    output: files.Path,
    extractor: dict[str, Any],
    by_path: Mapping[str, ReadyVideo],
    left_out: Mapping[str, files.Path],
    overwrite: bool,
) -> list[str]:
    """Writes `output` anew, with these videos and its others, and gives their ids.

    The files that are `left_out`, by their paths, lose the rows that it holds of them.
    """
    new = {video: by_path[path] for video, path in video_ids(by_path).items()}
    with _held_by(output, extractor, overwrite) as done:
        for video, path in video_ids(left_out).items():
            if video in done and _is_of(done[video], left_out[path]):
                del done[video]
        marks = {video: ready.checksum for video, ready in new.items() if video in done}
        _refuse_clashes({video: ready.file for video, ready in new.items()}, done, marks, output)
        write_features(output, extractor, new, dict.fromkeys(done, output))
    return list(new)


def _is_of(origin: _Origin, file: files.Path) -> bool:
    return os.path.realpath(origin.path) == os.path.realpath(file) or origin.checksum == checksum(file)


def _parts(output: files.Path, videos: Iterable[str]) -> dict[str, files.Path]:
    """Version 0.2 kept each finished video in a file of its own, until it joined them."""
    folder = output.with_name(output.name + ".parts")
    return {video: folder / f"{video}.hdf5" for video in videos} if folder.exists() else {}


def begun_with(output: files.Path, videos: Iterable[str]) -> dict[str, Any] | None:
    """The extractor that an earlier run into `output` recorded, if there was one."""
    for path in (output, *_parts(output, videos).values()):
        with contextlib.suppress(OSError, KeyError), h5py.File(os.fspath(path), "r") as file:
            return json.loads(file.attrs["caem_extractor"])
    return None


def _origins(path: files.Path, extractor: dict[str, Any]) -> dict[str, _Origin]:
    """The videos that an earlier output holds."""
    found: dict[str, _Origin] = {}

    def note(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            is_whole = extractor["kind"] == SPEECH_KIND or bool(node[()].any(axis=-1).all())
            source = os.fsdecode(node.attrs.get("source_path", b""))
            found[name] = _Origin(node.attrs.get("source_sha256", ""), source, is_whole)

    if not path.exists():
        return found
    try:
        with h5py.File(os.fspath(path), "r") as file:
            made_by = json.loads(file.attrs.get("caem_extractor", "null"))
            if not same_rows(made_by, extractor) or file.attrs["format_version"] > FORMAT_VERSION:
                raise CaemError(
                    f"{path} holds features of another extractor ({made_by}). Choose a new {argument('output')}."
                )
            file.visititems(note)
    except OSError as error:
        raise CaemError(
            f"{path} exists, and is no whole HDF5 file. Remove it, or choose a new {argument('output')}."
        ) from error
    return found


def _refuse_clashes(
    videos: Mapping[str, files.PathLike], held: Mapping[str, _Origin], marks: Mapping[str, str], output: files.Path
) -> None:
    """A video's rows may be replaced by those of its changed file, never by those of another folder's file."""
    _refuse_nested({*held, *videos})
    changed = sorted(video for video, mark in marks.items() if mark != held[video].checksum)
    for video in changed:
        before = held[video].path
        now = os.fspath(videos[video])
        # Where the earlier file is gone or was not recorded, the unchanged videos show that this is its folder.
        has_moved = not os.path.exists(before) and len(changed) < len(marks)
        if os.path.realpath(before) != os.path.realpath(now) and not has_moved:
            raise CaemError(
                f"{output} already holds a video {video!r}, from {before or 'another file'}, and {now} differs from "
                f"it. Extract the folder above both, so that their ids differ, or choose a new {argument('output')}."
            )


def extract_videos(
    indexer: Indexer, folder: files.Path, names: Sequence[str], output: files.Path, overwrite: bool = False
) -> Extraction:
    """Indexes the videos that `output` lacks, and then writes it anew. `names` are the files in `folder`."""
    extractor = indexer.extractor.description
    paths = video_ids(filter(is_video_name, names))
    parts = _parts(output, paths)
    with _held_by(output, extractor, overwrite) as done:
        resumed = {video: origin for part in parts.values() for video, origin in _origins(part, extractor).items()}
        held = done | resumed
        marks = _checksums(indexer, {video: path for video, path in paths.items() if video in held})
        _refuse_clashes({video: folder / path for video, path in paths.items()}, held, marks, output)
        kept = [video for video, mark in marks.items() if held[video].checksum == mark and held[video].is_whole]
        sources = dict.fromkeys(done, output) | {video: parts[video] for video in kept if video in resumed}
        sounds = {name for name in names if name.lower().endswith(SOUND_SUFFIXES)}
        indexer.only = sorted(set(names) - sounds - {paths[video] for video in kept})
        update = indexer.run(wait=True)
        indexed = ReadyVideos(files.Path(indexer.folder), indexer.store)
        for path in {each.video.path for each in indexed.all() if not each.video.has_picture} & {*paths.values()}:
            update.broken[path] = f"{folder / path} has sound and no picture. Extract its speech instead."
        for problem in update.broken.values():
            logger.warning("Skipped: %s", problem)
        fresh = {*update.encoded, *update.kept} - update.broken.keys()
        new = {video: indexed.find(path) for video, path in paths.items() if path in fresh}
        if not sources and not new:
            raise CaemError(
                f"None of the {len(paths)} videos could be decoded, so nothing was written. Check the files."
            )
        write_features(output, extractor, new, sources)
        _remove_parts(parts.values(), output.with_name(output.name + ".parts"))
    return Extraction(list(new), kept, [folder / path for path in update.broken])


def _checksums(indexer: Indexer, paths: Mapping[str, str]) -> dict[str, str]:
    """By the videos' ids. A file that the index knows is not read again, and one that cannot be read is left out."""
    entries = indexer.store.entries(indexer.folder)
    marks = {}
    for video, path in paths.items():
        file = os.path.join(indexer.folder, path)
        with contextlib.suppress(OSError):
            known = path in entries and entries[path].stamp == stamp_of(file) and entries[path].checksum
            marks[video] = known or checksum(file)
    return marks


def _remove_parts(parts: Iterable[files.Path], folder: files.Path) -> None:
    """Only our own files go, and the folders that this leaves empty."""
    for part in parts:
        part.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            while part != folder:
                part = part.parent
                os.rmdir(part)
