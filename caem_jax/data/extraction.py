"""Extracts a folder of videos into one HDF5 file, and resumes where it stopped."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import h5py
from tqdm import tqdm

from caem_jax import files
from caem_jax.errors import CaemError, some_of
from caem_jax.readers.fields import VIDEO_SUFFIXES

if TYPE_CHECKING:
    from caem_jax.encoders.extractor import Extractor

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Extraction(NamedTuple):
    extracted: list[str]
    kept: list[str]
    broken: list[files.Path]


def find_videos(path: files.Path) -> dict[str, files.Path]:
    if not path.exists():
        raise CaemError(f"There is no folder {path}. Give a folder of video files.")
    found: dict[str, files.Path] = {}
    for file in files.visible_files(path) if path.is_dir() else [path]:
        if file.suffix.lower() in VIDEO_SUFFIXES and found.setdefault(file.stem, file) != file:
            raise CaemError(f"{found[file.stem]} and {file.name} would both be the video {file.stem!r}. Rename one.")
    if not found:
        raise CaemError(f"{path} holds no video. Give files that end in {some_of(VIDEO_SUFFIXES)}.")
    return found


def _content_mark(path: files.Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]


def _marks(path: files.Path, extractor: "Extractor") -> dict[str, str]:
    """The videos that an earlier output holds, each with its source's checksum."""
    if not path.exists():
        return {}
    try:
        with h5py.File(os.fspath(path), "r") as file:
            made_by = json.loads(file.attrs.get("caem_extractor", "null"))
            if made_by != extractor.description or file.attrs["format_version"] > FORMAT_VERSION:
                raise CaemError(f"{path} holds features of another extractor ({made_by}). Choose a new --output.")
            return {name: file[name].attrs["source_sha256"] for name in file}
    except OSError as error:
        raise CaemError(f"{path} exists, and is no whole HDF5 file. Remove it, or choose a new --output.") from error


def _new_file(path: files.Path, extractor: "Extractor") -> h5py.File:
    file = h5py.File(os.fspath(path), "w")
    file.attrs.update(caem_extractor=json.dumps(extractor.description), format_version=FORMAT_VERSION)
    return file


def extract_videos(videos: Mapping[str, files.Path], output: files.Path, extractor: "Extractor") -> Extraction:
    """Each finished video is saved on its own at once, and all are joined into `output` at the end."""
    if files.is_remote(output):
        raise CaemError(f"{output} is in a bucket. Extract to a local file, and copy that.")
    parts, result = output.with_name(output.name + ".parts"), Extraction([], [], [])
    with files.locked(output.with_name(f".{output.name}.lock"), f"Another process is writing {output}. Wait for it."):
        done = _marks(output, extractor)
        sources = dict.fromkeys(done, output)
        with tqdm(desc="Extracting", unit=" frames", disable=None) as bar:
            for number, (name, path) in enumerate(videos.items(), 1):
                bar.set_description(f"Extracting {number}/{len(videos)}")
                part = parts / f"{name}.hdf5"
                resumed = _marks(part, extractor)
                try:
                    mark = _content_mark(path)
                    is_new = mark not in (done.get(name), resumed.get(name))
                    features = extractor.features(path, bar.update) if is_new else None
                except (CaemError, OSError) as error:
                    logger.warning("%s", error)
                    result.broken.append(path)
                    continue
                if features:
                    with files.atomic_file(part) as partial, _new_file(partial, extractor) as file:
                        file.create_dataset(name, data=features[0]).attrs.update(
                            duration=features[1], source_sha256=mark
                        )
                    logger.info("%s: %d rows for %.1f s", path.name, len(features[0]), features[1])
                if done.get(name) != mark:
                    sources[name] = part
                (result.extracted if features else result.kept).append(name)
        if not sources:
            raise CaemError(
                f"None of the {len(videos)} videos could be decoded, so nothing was written. Check the files."
            )
        with files.atomic_file(output) as partial, _new_file(partial, extractor) as file:
            for name, source in sources.items():
                with h5py.File(os.fspath(source), "r") as held:
                    held.copy(name, file)
        parts.rmtree(missing_ok=True)
    return result
