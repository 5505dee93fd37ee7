"""Traces are no longer kept on disk. JAX's own cache keeps the compiled programs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from caem_jax import files

Step = Callable[[Any, Any], tuple[Any, dict[str, jax.Array]]]


def folder_for(devices: Sequence[Any]) -> files.Path | None:
    return None


def kept(step: Step, folder: files.Path, settings: Any) -> Step:
    return step
