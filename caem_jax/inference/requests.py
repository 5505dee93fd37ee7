"""Checks what a caller asks of a model, or of zero-shot."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from caem_jax.errors import CaemError, quoted


def require_seconds(value: Any, name: str) -> float:
    if not isinstance(value, int | float | np.number) or not 0 < value < math.inf:
        raise CaemError(f"The {name} must be a number of seconds above 0, not {quoted(value)}.")
    return float(value)


def require_queries(queries: Sequence[Any], top_k: int) -> None:
    if top_k < 1 or isinstance(queries, str):
        raise CaemError("Give a list of queries, and a top_k of 1 or more.")
