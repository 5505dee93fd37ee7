"""Keeps traced programs on disk. JAX's own cache is keyed by the trace, so it cannot save the tracing."""

import contextlib
import importlib.metadata
import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax

from caem_jax import files
from caem_jax.errors import CaemError

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")

Step = Callable[[Any, Any], tuple[Any, dict[str, jax.Array]]]


def folder_for(devices: Sequence[Any]) -> files.Path | None:
    """None unless asked for: code that was patched in memory would get the unpatched trace."""
    cache = jax.config.values["jax_compilation_cache_dir"]
    tested = [device.platform for device in devices] == ["cpu"]
    return files.absolute(cache) / "traces" if os.environ.get("CAEM_KEEP_TRACES") == "1" and cache and tested else None


def _code_digest() -> str:
    sources = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    versions = [importlib.metadata.version(name) for name in _LIBRARIES]
    return files.digest([files.digest_bytes(path.read_bytes()) for path in sources] + versions)


# Read on import, so that an edit during a run cannot file the old code's trace under the new code's name.
_CODE = _code_digest()


def kept(step: Step, folder: files.Path, settings: Any) -> Step:
    """`step`, for use under jit. `settings` is JSON data that holds all on which it depends, but its arguments."""

    def kept_step(state: Any, batch: Any) -> tuple[Any, dict[str, jax.Array]]:
        arrays, structure = jax.tree.flatten((state, batch))

        def flat_step(*arrays: jax.Array) -> tuple[list[jax.Array], dict[str, jax.Array]]:
            state, report = step(*jax.tree.unflatten(structure, arrays))
            return jax.tree.leaves(state), report

        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
        key = [_CODE, settings, repr(structure), repr(shapes), repr(sorted(jax.config.values.items()))]
        path = folder / files.digest(key)
        if (program := _read(path)) is None:
            program = bytes(jax.export.export(jax.jit(flat_step))(*shapes).serialize())
            with contextlib.suppress(OSError, CaemError):  # A cache that cannot be written only costs time.
                files.write_bytes(path, files.digest_bytes(program).encode() + b"\n" + program)
        leaves, report = jax.export.deserialize(bytearray(program)).call(*arrays)
        return jax.tree.unflatten(jax.tree.structure(state), leaves), report

    return kept_step


def _read(path: files.Path) -> bytes | None:
    with contextlib.suppress(OSError):
        digest, _, program = path.read_bytes().partition(b"\n")
        if digest == files.digest_bytes(program).encode():
            return program
    return None
