"""The places that hold features: an HDF5 file, one file of many arrays, or a folder with a file for each video."""

import contextlib
import errno
import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import h5py
import numpy as np
from etils import epy
from jaxtyping import Float

from caem_jax import files, tensors
from caem_jax.errors import CaemError, argument, some_of
from caem_jax.readers import buckets, fields, text

MAX_VALUES = 1 << 30
USUAL_NAMES = ("features", "c3d_features")
TORCH_SUFFIXES = (".pt", ".pth")
_STREAM = re.compile(r"(.*[_/])?(rgb|flow)(_[^/]*)?", re.IGNORECASE)
# What h5py, zipfile and NumPy raise on damaged files.
_DAMAGE = (ValueError, TypeError, LookupError, OverflowError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_NPY_TYPE = re.compile(rb"""descr['"]: *['"]([<>|=]?\w+)""")
_NPY_SHAPE = re.compile(rb"""shape['"]: *\(([\dL, ]*)\)""")
_NPY_ORDER = re.compile(rb"""fortran_order['"]: *(True|False)""")


def as_rows(array: Any, source: str) -> Float[np.ndarray, "rows width"]:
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
    finite = np.isfinite(rows).all(axis=1)
    if not finite.all():
        raise CaemError(f"{source} has NaN or infinite values, first in row {finite.argmin()}. Extract it again.")
    return rows


def is_damage(error: Exception) -> bool:
    """Whether an error in reading comes from the file's content, and not from the machine, the network or Python."""
    if type(error) is OSError:  # HDF5's own errors have no number, and a damaged offset is an invalid argument.
        return error.errno in (None, errno.EINVAL)
    return isinstance(error, _DAMAGE)


@contextlib.contextmanager
def reading(source: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            error.filename = error.filename or str(source)
        if not is_damage(error):
            raise
        raise CaemError(
            f"{source} cannot be read as features ({type(error).__name__}: {str(error)[:200]}). "
            "If it is damaged or cut short, download or extract it again."
        ) from error


class StoredArray:
    """An array of a .npy or .npz file. Its shape comes from the header, and its values are read on demand.

    NumPy's own reader parses the header with `ast`, which fails in Python 3.11.7 if any other thread does so too
    (python/cpython#106905).
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        length = int.from_bytes(file.read(2 if is_first_version else 4), "little")
        header = file.read(min(length, 1 << 16))
        shape, order, kind = (pattern.search(header) for pattern in (_NPY_SHAPE, _NPY_ORDER, _NPY_TYPE))
        if not (shape and order and header.rstrip().endswith(b"}")):
            raise ValueError("its header is not that of a .npy file")
        self._start = file.tell()
        self._is_transposed = order[1] == b"True"
        self._dtype = np.dtype(kind[1].decode() if kind else "V")  # Records have a list of types.
        self.shape = tuple(int(size) for size in re.findall(rb"\d+", shape[1]))
        self.is_pickled = self._dtype.hasobject

    def load(self, source: str) -> np.ndarray:
        if self.is_pickled:
            raise CaemError(
                f"{source} cannot be read: it holds pickled objects, which could run code. If you trust it, load it "
                "with numpy.load(allow_pickle=True), and save each video's numbers as a .npy file of their own."
            )
        if self._dtype.kind not in "fiu":
            raise CaemError(f"{source} has shape {self.shape} and type {self._dtype}. Give numbers as [time, width].")
        count = math.prod(self.shape)
        self._file.seek(0)  # An archive checks its checksum only if the member is read from the start.
        content = self._file.read(self._start + count * self._dtype.itemsize)
        values = np.frombuffer(content, self._dtype, count, self._start).copy()
        return values.reshape(self.shape, order="F" if self._is_transposed else "C")


def read_rows(array: Any, source: str) -> Float[np.ndarray, "rows width"]:
    if math.prod(getattr(array, "shape", None) or ()) > MAX_VALUES:
        raise CaemError(f"{source} has shape {array.shape}, over the limit of {MAX_VALUES:,} values. Use fewer rows.")
    with reading(source):
        return as_rows(array.load(source) if isinstance(array, StoredArray) else array, source)


def open_arrays(path: files.Path, stack: contextlib.ExitStack) -> Any:
    """A file's one array, or its arrays by name. They can be read until `stack` closes."""
    file = stack.enter_context(path.open("rb"))
    head = file.read(200)
    text.refuse_web_page(path, head)
    file.seek(0)
    archive = stack.enter_context(zipfile.ZipFile(file)) if head.startswith(b"PK") else None
    if path.suffix.lower() in TORCH_SUFFIXES:
        # torch loads a file whole, so the archive's own list of sizes is asked first.
        if archive and max(member.file_size for member in archive.infolist()) > 4 * MAX_VALUES:
            raise CaemError(f"{path} holds a tensor over the limit of {MAX_VALUES >> 28} GiB. Use fewer rows.")
        return tensors.load_torch(path)
    if archive is None:
        return StoredArray(file)
    members = [name for name in archive.namelist() if name.endswith(".npy")]
    return {name.removesuffix(".npy"): StoredArray(stack.enter_context(archive.open(name))) for name in members}


def matrices(node: Mapping[Any, Any], depth: int = 4) -> dict[str, Any]:
    """The arrays of two or more axes under a group or a dict, by their paths."""
    found: dict[str, Any] = {}
    for name, child in node.items():
        if isinstance(child, Mapping) and depth:
            found |= {f"{name}/{path}": array for path, array in matrices(child, depth - 1).items()}
        elif len(getattr(child, "shape", None) or ()) >= 2:
            found[str(name)] = child
    return found


def are_streams(names: Sequence[str]) -> bool:
    """Whether these are one video's RGB and optical flow."""
    return sorted(found[2].lower() if (found := _STREAM.fullmatch(name)) else "" for name in names) == ["flow", "rgb"]


def choose_arrays(node: Any, wanted: Sequence[str], source: str) -> dict[str, Any]:
    """A video's features among its named arrays: those asked for, the usual name, the only matrix, or RGB and flow."""
    if not isinstance(node, Mapping):
        return {"": node}
    for name in () if wanted else USUAL_NAMES:
        if name in node and not isinstance(node[name], Mapping):
            return {name: node[name]}
    found = matrices(node)
    if wanted:
        chosen = [[path for path in found if f"/{path}".endswith(f"/{name}")] for name in wanted]
        if all(len(paths) == 1 for paths in chosen):
            return {path: found[path] for (path,) in chosen}
    elif len(found) == 1 or are_streams(list(found)):
        return {path: found[path] for path in sorted(found, key=lambda path: "flow" in path.lower())}
    raise CaemError(
        f"{source} holds {some_of(found or node) or 'nothing'}. Name the array to use, or several to join, as in "
        f"{argument('data.feature_arrays', next(iter(found), 'NAME'))}."
    )


_ARRAY_SUFFIXES = (".npy", ".npz", *TORCH_SUFFIXES)
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".p")
_DEEPEST_FOLDER = 6
_MOST_ARRAYS_OF_A_VIDEO = 8


class FeatureStore:
    """The videos of a file, by name. They can be read until `stack` closes."""

    extractor: dict[str, Any] | None = None

    def __init__(self, path: files.Path, videos: Mapping[str, Any], stack: contextlib.ExitStack) -> None:
        self.path = path
        self.stack = stack
        self.names = list(videos)
        self._videos = videos

    def signature(self) -> list[Any]:
        return [files.signature(self.path)]

    def duration(self, name: str) -> float | None:
        return None

    def open(self, name: str, stack: contextlib.ExitStack) -> tuple[Any, str]:
        """The video's array or named arrays, which can be read until `stack` closes, and how to name them."""
        source = str(self.path) if self.names == [self.path.stem] else f"{self.path}, video {name}"
        with reading(source):
            return self._videos[name], source


def _array_files(folder: files.Path, depth: int) -> Iterator[tuple[str, files.Path]]:
    for entry in files.visible_files(folder):
        if entry.suffix.lower() in _ARRAY_SUFFIXES:
            yield entry.stem, entry
        elif depth and entry.name != "__MACOSX" and entry.suffix.lower() not in (".jpg", ".png") and entry.is_dir():
            yield from ((f"{entry.name}/{name}", path) for name, path in _array_files(entry, depth - 1))


class _Folder(FeatureStore):
    """One file a video. It holds each one's paths, and opens them on demand."""

    def signature(self) -> list[Any]:
        return [files.signature(path) for paths in self._videos.values() for path in paths]

    def open(self, name: str, stack: contextlib.ExitStack) -> tuple[Any, str]:
        paths = self._videos[name]
        if len(paths) > 1:
            raise CaemError(f"{self.path}: the video {name} could be {some_of(p.name for p in paths)}. Remove one.")
        with reading(paths[0]):
            return open_arrays(paths[0], stack), str(paths[0])


def _one_file(path: files.Path, wanted: list[str]) -> FeatureStore:
    """A .npy, .npz or .pt file: one video that the file is named after, or many videos by name."""
    with reading(path), contextlib.ExitStack() as stack:
        content = open_arrays(path, stack)
        if isinstance(content, StoredArray) and content.is_pickled and content.shape == ():
            raise _refuse_pickle(path, f"numpy.load({str(path)!r}, allow_pickle=True).item().items()")
        videos = {path.stem: content}
        if isinstance(content, Mapping) and content.keys().isdisjoint((*USUAL_NAMES, *wanted)):
            found = list(matrices(content))
            if len(found) > 1 and not are_streams(found):
                videos = {str(name): video for name, video in content.items()}
        return FeatureStore(path, videos, stack.pop_all())


class _Hdf5File(FeatureStore):
    """One dataset or group a video. Videos from subfolders lie in nested groups."""

    def __init__(self, path: files.Path) -> None:
        with reading(path), contextlib.ExitStack() as stack:
            self._file = stack.enter_context(h5py.File(os.fspath(path), "r"))
            self.extractor = json.loads(self._file.attrs.get("caem_extractor", "null"))
            super().__init__(path, self._file, stack.pop_all())
            self.names = list(self._names(self._file, _DEEPEST_FOLDER))

    def _names(self, group: h5py.Group, depth: int) -> Iterator[str]:
        # Groups side by side are of one kind, so the first that is a video saves opening thousands.
        may_be_folders = depth > 0
        for name in group:
            child = group.get(name) if may_be_folders else None
            if isinstance(child, h5py.Group) and (may_be_folders := self._is_folder(child, _DEEPEST_FOLDER)):
                yield from (f"{name}/{video}" for video in self._names(child, depth - 1))
            else:
                yield name

    def _is_folder(self, group: h5py.Group, depth: int) -> bool:
        if self.extractor or (len(group) > _MOST_ARRAYS_OF_A_VIDEO and "duration" not in group.attrs):
            return True
        if not depth or "duration" in group.attrs or any(name in group for name in USUAL_NAMES):
            return False
        children = {name: child for name, child in group.items() if child is not None}
        return not are_streams(list(children)) and any(
            "duration" in child.attrs or (isinstance(child, h5py.Group) and self._is_folder(child, depth - 1))
            for child in children.values()
        )

    def signature(self) -> list[Any]:
        found = {os.fspath(self.path): None}
        with reading(self.path):
            _add_sources(self._file, found)
        return [files.signature(files.Path(path)) for path in found]

    def duration(self, name: str) -> float | None:
        with reading(f"{self.path}, video {name}"):
            value = self._file[name].attrs.get("duration")
            return None if value is None else fields.seconds(np.asarray(value).item())


def _add_sources(file: h5py.File, found: dict[str, None]) -> None:
    """Adds every file that this one reads from: by external links, virtual datasets or external storage."""
    links: list[tuple[bytes, int]] = []
    file.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
    named: set[str] = set()
    for name, kind in links:
        if kind == h5py.h5l.TYPE_EXTERNAL:
            named.add(os.fsdecode(file.id.links.get_val(name)[0]))
        elif kind == h5py.h5l.TYPE_HARD and isinstance(node := h5py.h5o.open(file.id, name), h5py.h5d.DatasetID):
            layout = node.get_create_plist()
            named.update(os.fsdecode(layout.get_external(n)[0]) for n in range(layout.get_external_count()))
            if layout.get_layout() == h5py.h5d.VIRTUAL:
                named.update(layout.get_virtual_filename(n) for n in range(layout.get_virtual_count()))
    folder = os.path.dirname(file.filename)
    for source in sorted(named):
        # The places where HDF5 looks for a file that another names.
        for place in (os.path.join(folder, source), os.path.join(folder, os.path.basename(source)), source):
            if os.path.isfile(place) and (place := os.path.abspath(place)) not in found:
                found[place] = None
                if h5py.is_hdf5(place):
                    with h5py.File(place, "r") as shard:
                        _add_sources(shard, found)


def _not_read(path: files.Path, what: str, modules: str, pairs: str) -> CaemError:
    return CaemError(
        f"{path} is {what}. Convert it to a folder with one .npy file for each video, in Python:\n"
        f"  import {modules}, numpy, pathlib\n"
        "  pathlib.Path('features').mkdir()\n"
        f"  for video, rows in {pairs}:\n"
        "      numpy.save(f'features/{video}.npy', rows)"
    )


def _refuse_lmdb(path: files.Path) -> CaemError:
    pairs = (
        "((key.decode(), numpy.load(io.BytesIO(value))['features']) "
        f"for key, value in lmdb.open({str(path)!r}, readonly=True, subdir={path.is_dir()}).begin().cursor())"
    )
    return _not_read(
        path, "an LMDB database, which is not read because each project packs its values differently", "io, lmdb", pairs
    )


def _refuse_pickle(path: files.Path, pairs: str) -> CaemError:
    return _not_read(
        path, "pickled. A pickle can run code, so it is never read; open it only if you trust it", "pickle", pairs
    )


def open_store(path: files.Path, wanted: list[str]) -> FeatureStore:
    if not path.exists():
        raise CaemError(f"There are no features at {path}. Give an HDF5 file, or a folder of .npy, .npz or .pt files.")
    if files.is_remote(path):
        return open_store(buckets.local_copy(path, (*_ARRAY_SUFFIXES, *_PICKLE_SUFFIXES, ".h5", ".hdf5")), wanted)
    if not path.is_dir():
        with path.open("rb") as file:
            head = file.read(200)
        text.refuse_web_page(path, head)
        if path.suffix.lower() in _ARRAY_SUFFIXES and not head.startswith(b"\x89HDF"):
            return _one_file(path, wanted)
        if b"\xde\xc0\xef\xbe" in head[:24]:
            raise _refuse_lmdb(path)
        if head.startswith((b"\x80", b"(dp0\n", b"(dp1\n")) or path.suffix.lower() in _PICKLE_SUFFIXES:
            raise _refuse_pickle(path, f"pickle.load(open({str(path)!r}, 'rb')).items()")
        return _Hdf5File(path)
    entries = files.visible_files(path)
    if not any(entry.suffix.lower() in _ARRAY_SUFFIXES for entry in entries):
        packed = [entry.name for entry in entries if entry.suffix in (".h5", ".hdf5")]
        if len(packed) > 1:
            raise CaemError(f"{path} holds {some_of(packed)}. Name one, or join several by commas.")
        if packed:
            return _Hdf5File(path / packed[0])
        if (path / "data.mdb").exists():
            raise _refuse_lmdb(path)
        if pickles := [entry.suffix for entry in entries if entry.suffix.lower() in _PICKLE_SUFFIXES]:
            each = f"pathlib.Path({str(path)!r}).glob('*{pickles[0]}')"
            raise _refuse_pickle(path, f"((file.stem, pickle.loads(file.read_bytes())) for file in {each})")
    videos = epy.groupby(_array_files(path, _DEEPEST_FOLDER), key=lambda pair: pair[0], value=lambda pair: pair[1])
    return _Folder(path, videos, contextlib.ExitStack())
