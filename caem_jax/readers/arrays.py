"""One video's array: checking it, choosing it among named arrays, and reading it without loading too much."""

import contextlib
import math
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.errors import CaemError, some_of
from caem_jax.readers import text
from caem_jax.storage import torch_file

MAX_VALUES = 1 << 30
USUAL_NAMES = ("features", "c3d_features")
TORCH_SUFFIXES = (".pt", ".pth")
_STREAM = re.compile(r"(.*[_/])?(rgb|flow)(_[^/]*)?", re.IGNORECASE)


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
def reading(source: object) -> Iterator[None]:
    try:
        yield
    except CaemError:
        raise
    except Exception as error:  # h5py, zipfile and NumPy each raise several kinds on damaged files
        raise CaemError(
            f"{source} cannot be read as features ({type(error).__name__}: {str(error)[:200]}). "
            "If it is damaged or cut short, download or extract it again."
        ) from error


def _check_size(shape: Sequence[int], source: str) -> None:
    if math.prod(shape) > MAX_VALUES:
        raise CaemError(f"{source} has shape {shape}, over the limit of {MAX_VALUES:,} values. Use fewer rows.")


class StoredArray:
    """An array of a .npy or .npz file. Its shape comes from the header, and its values are read on demand."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        first = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        self.shape, _, dtype = header(file)
        self.is_pickled = dtype.hasobject

    def load(self, source: str) -> np.ndarray:
        if self.is_pickled:
            raise CaemError(
                f"{source} cannot be read: it holds pickled objects, which could run code. If you trust it, load it "
                "with numpy.load(allow_pickle=True), and save each video's numbers as a .npy file of their own."
            )
        self._file.seek(0)
        return np.lib.format.read_array(self._file, allow_pickle=False)


def read_rows(array: Any, source: str) -> Float[np.ndarray, "n d"]:
    _check_size(getattr(array, "shape", None) or (), source)
    with reading(source):
        return as_rows(array.load(source) if isinstance(array, StoredArray) else array, source)


def open_arrays(path: files.Path, stack: contextlib.ExitStack) -> Any:
    """A file's one array, or its arrays by name. They can be read until `stack` closes."""
    file = stack.enter_context(path.open("rb"))
    text.refuse_web_page(path, head := file.read(200))
    file.seek(0)
    archive = stack.enter_context(zipfile.ZipFile(file)) if head.startswith(b"PK") else None
    if path.suffix.lower() in TORCH_SUFFIXES:
        # torch loads a file whole, so the archive's own list of sizes is asked first.
        if archive and max(member.file_size for member in archive.infolist()) > 4 * MAX_VALUES:
            raise CaemError(f"{path} holds a tensor over the limit of {MAX_VALUES >> 28} GiB. Use fewer rows.")
        return torch_file.load(path)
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
        f"--config.data.feature_arrays={next(iter(found), 'NAME')}."
    )
