"""CAEM, de-biased temporal sentence grounding, in JAX and Flax."""

from typing import TYPE_CHECKING, Any

from caem_jax import _released
from caem_jax.errors import CaemError

if TYPE_CHECKING:
    from caem_jax.inference.grounder import Grounder, Moment

__all__ = ["CaemError", "Grounder", "Moment"]

_released.install()


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that commands without a model never import JAX.
    if name in ("Grounder", "Moment"):
        import importlib

        return getattr(importlib.import_module("caem_jax.inference.grounder"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
