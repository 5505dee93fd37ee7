"""The one reader of video features: HDF5 files, folders of .npy, .npz or .pt, and several streams joined."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.errors import CaemError, some_of
from caem_jax.readers import fields, text
from caem_jax.storage import torch_file

MAX_VALUES = 1 << 30
STREAM_SLACK = 2
_ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth")
_ARRAY_NAMES = ("features", "c3d_features")


def unit_rows(rows: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
    """Rows of length 1. A row of zeros stays zeros."""
    return rows / np.maximum(np.sqrt(np.einsum("nd,nd->n", rows, rows)), 1e-12)[:, None]


def as_rows(array: Any, source: str) -> Float[np.ndarray, "n d"]:
    """A checked float32 matrix. Extra axes of length 1 are removed, and a vector is one row."""
    try:
        rows = np.asarray(array)
    except (ValueError, TypeError, RuntimeError) as error:
        raise CaemError(f"{source} is not an array ({error}). Give one row of numbers a time step.") from None
    shape = rows.shape
    rows = np.atleast_2d(rows if rows.ndim == 2 else rows.squeeze())
    if len(shape) == 0 or rows.ndim != 2 or rows.size == 0 or rows.dtype.kind not in "fiu":
        raise CaemError(f"{source} has shape {shape} and type {rows.dtype}. Give numbers as [time, width].")
    with np.errstate(over="ignore"):
        rows = rows.astype(np.float32, copy=False)
    if not (finite := np.isfinite(rows).all(axis=1)).all():
        raise CaemError(f"{source} has NaN or infinite values, first in row {finite.argmin()}. Extract it again.")
    return rows


@contextlib.contextmanager
def _reading(source: object) -> Iterator[None]:
    try:
        yield
    except CaemError:
        raise
    except Exception as error:  # h5py, zipfile and NumPy each raise several kinds on damaged files
        raise CaemError(
            f"{source} cannot be read as features ({type(error).__name__}: {str(error)[:200]}). "
            "If it is damaged or cut short, download or extract it again."
        ) from error


def _the_array(arrays: Any, source: str) -> Any:
    """The features among a video's named arrays: by name, or else the only matrix."""
    for name in _ARRAY_NAMES:
        if name in arrays:
            return arrays[name]
    matrices = [name for name in arrays if len(getattr(arrays[name], "shape", ())) >= 2]
    if len(matrices) != 1:
        raise CaemError(f"{source} holds {some_of(arrays) or 'nothing'}. Name the array to use 'features'.")
    return arrays[matrices[0]]


def _check_size(shape: Sequence[int], source: str) -> None:
    if np.prod(shape, dtype=float) > MAX_VALUES:
        raise CaemError(f"{source} has shape {shape}, over the limit of {MAX_VALUES:,} values. Use fewer rows.")


def _read_array_file(path: files.Path) -> Float[np.ndarray, "n d"]:
    source = str(path)
    with _reading(path):
        if path.suffix.lower() in (".pt", ".pth"):
            content = torch_file.load(path)
            return as_rows(_the_array(content, source) if isinstance(content, dict) else content, source)
        with path.open("rb") as file:
            text.refuse_web_page(path, file.read(200))
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            array = loaded if isinstance(loaded, np.ndarray) else _the_array(loaded, source)
        _check_size(array.shape, source)
        return as_rows(array, source)


class _ArrayFiles:
    """One file a video."""

    extractor = None

    def __init__(self, path: files.Path) -> None:
        self.path = path
        entries = files.visible_files(path) if path.is_dir() else [path]
        self._files: dict[str, list[files.Path]] = {}
        for entry in entries:
            if entry.suffix.lower() in _ARRAY_SUFFIXES:
                self._files.setdefault(entry.stem, []).append(entry)
        self.names = list(self._files)

    def signature(self) -> list[Any]:
        return [files.signature(path) for paths in self._files.values() for path in paths]

    def duration(self, name: str) -> float | None:
        return None

    def read(self, name: str) -> Float[np.ndarray, "n d"]:
        if len(paths := self._files[name]) > 1:
            raise CaemError(f"{self.path}: the video {name} could be {some_of(p.name for p in paths)}. Remove one.")
        return _read_array_file(paths[0])

    def close(self) -> None:
        pass


class _Hdf5File:
    """One dataset or group a video."""

    def __init__(self, path: files.Path) -> None:
        self.path = path
        with _reading(path):
            self._file = h5py.File(path.open("rb") if files.is_remote(path) else os.fspath(path), "r")
            self.names = list(self._file)
            self.extractor = json.loads(self._file.attrs.get("caem_extractor", "null"))

    def signature(self) -> list[Any]:
        return [files.signature(self.path)]

    def duration(self, name: str) -> float | None:
        with _reading(f"{self.path}, video {name}"):
            value = self._file[name].attrs.get("duration")
            return None if value is None else fields.seconds(np.asarray(value).item())

    def read(self, name: str) -> Float[np.ndarray, "n d"]:
        source = f"{self.path}, video {name}"
        with _reading(source):
            node = self._file[name]
            dataset = node if isinstance(node, h5py.Dataset) else _the_array(node, source)
            _check_size(dataset.shape, source)
            return as_rows(dataset[()], source)

    def close(self) -> None:
        self._file.close()


def _open_stream(path: files.Path) -> _ArrayFiles | _Hdf5File:
    if not path.exists():
        raise CaemError(f"There are no features at {path}. Give an HDF5 file, or a folder of .npy, .npz or .pt files.")
    if not path.is_dir():
        with path.open("rb") as file:
            head = file.read(200)
        text.refuse_web_page(path, head)
        is_hdf5 = head.startswith(b"\x89HDF") or path.suffix.lower() not in _ARRAY_SUFFIXES
        return _Hdf5File(path) if is_hdf5 else _ArrayFiles(path)
    stream = _ArrayFiles(path)
    packed = [] if stream.names else [file for file in files.visible_files(path) if file.suffix in (".h5", ".hdf5")]
    if len(packed) > 1:
        raise CaemError(f"{path} holds {some_of(file.name for file in packed)}. Name one, or join several by commas.")
    return _Hdf5File(packed[0]) if packed else stream


class Features(contextlib.AbstractContextManager["Features"]):
    """Feature rows by video id, from one path or from several streams."""

    def __init__(self, paths: Sequence[files.PathLike]) -> None:
        self._streams = [_open_stream(files.absolute(path)) for path in paths]
        self._ids = [_ids_of(stream.names, stream.path) for stream in self._streams]
        self.name = " + ".join(stream.path.name for stream in self._streams)
        self.location = ",".join(str(stream.path) for stream in self._streams)
        self.extractor: dict[str, Any] | None = self._streams[0].extractor if len(paths) == 1 else None

    def __exit__(self, *_: object) -> None:
        for stream in self._streams:
            stream.close()

    def _names(self, video: str) -> list[str] | None:
        names = [aliases[found] for ids, aliases in self._ids if (found := ids.find(video)) is not None]
        return names if len(names) == len(self._streams) else None

    def __contains__(self, video: str) -> bool:
        return self._names(video) is not None

    @property
    def videos(self) -> list[str]:
        return self._streams[0].names

    def signature(self) -> list[Any]:
        return [stream.signature() for stream in self._streams]

    def duration(self, video: str) -> float | None:
        """The duration that an HDF5 file keeps with the video, if any."""
        names = self._names(video)
        return None if names is None else self._streams[0].duration(names[0])

    def durations(self) -> dict[str, float]:
        return {video: length for video in self.videos if (length := self._streams[0].duration(video))}

    def read(self, video: str) -> Float[np.ndarray, "n d"]:
        names = self._names(video)
        if names is None:
            raise CaemError(f"{self.location} has no video {video!r}. It has {some_of(self.videos) or 'none'}.")
        return self._joined(video, names)

    def read_only_video(self) -> Float[np.ndarray, "n d"]:
        """The rows of a source that holds one video, whatever each stream calls it."""
        for stream in self._streams:
            if len(stream.names) != 1:
                raise CaemError(f"{stream.path} holds {len(stream.names):,} videos. Choose one with --video_id.")
        return self._joined(self.videos[0], [stream.names[0] for stream in self._streams])

    def _joined(self, video: str, names: list[str]) -> Float[np.ndarray, "n d"]:
        parts = [stream.read(name) for stream, name in zip(self._streams, names, strict=True)]
        if len(parts) == 1:
            return parts[0]
        lengths = [len(part) for part in parts]
        if max(lengths) - min(lengths) > STREAM_SLACK:
            raise CaemError(
                f"{self.location}: the streams of {video} have {' and '.join(map(str, lengths))} rows, "
                f"more than {STREAM_SLACK} apart. Extract them at the same rate."
            )
        return np.concatenate([unit_rows(part[: min(lengths)]) for part in parts], axis=1)


def _ids_of(names: list[str], path: files.Path) -> tuple[fields.VideoIds, dict[str, str]]:
    """Lets `VIDEO__settings` stand for VIDEO, where only one name starts so."""
    heads: dict[str, list[str]] = {}
    for name in names:
        if (head := name.partition("__")[0]) not in ("", "v", name):
            heads.setdefault(head, []).append(name)
    aliases = {head: found[0] for head, found in heads.items() if len(found) == 1} | {name: name for name in names}
    return fields.VideoIds(aliases, path), aliases
