"""The one place where the branches' proposals are fused and ranked, and a caller's request is checked."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Real

from caem_jax.config.settings import RankingSettings
from caem_jax.errors import CaemError, quoted
from caem_jax.metrics import AP_DEPTH
from caem_jax.models.backbone import Proposals
from caem_jax.models.counterfactual import fuse
from caem_jax.spans import rank_moments, suppress

MAX_CHARACTERS = 10_000
TOP_K = AP_DEPTH


def top_moments(settings: RankingSettings, branches: Any, weight: Any) -> Float[jax.Array, "batch ranks 3"]:
    """Fuses the branches' proposals with λ = `weight` and applies NMS, on the device. Times are fractions."""
    spans, scores = fuse(branches, weight, settings.offsets)
    return suppress(spans.clip(0, 1), scores, settings.nms, TOP_K)


def top_seconds(
    settings: RankingSettings, branches: Proposals, durations: Real[np.ndarray, " batch"], top_k: int
) -> Float[np.ndarray, "batch ranks 3"]:
    """As `top_moments`, for proposals on the host, and in seconds."""
    spans, scores = map(np.asarray, fuse(branches, settings.weight, settings.offsets))
    return rank_moments(spans, scores, durations, settings.nms, top_k)


def require_seconds(value: Any, name: str) -> float:
    if not isinstance(value, int | float | np.number) or not 0 < value < math.inf:
        raise CaemError(f"The {name} must be a number of seconds above 0, not {quoted(value)}.")
    return float(value)


def require_queries(queries: Sequence[Any], top_k: int) -> None:
    if top_k < 1 or isinstance(queries, str):
        raise CaemError("Give a list of queries, and a top_k of 1 or more.")


def require_sentences(queries: Sequence[str]) -> None:
    if isinstance(queries, str):
        raise CaemError("Give a list of queries, not one string.")
    for query in queries:
        if not isinstance(query, str) or not any(character.isalnum() for character in query):
            raise CaemError(f"The query {quoted(query)} has no words. Describe the moment in a sentence.")
        if len(query) > MAX_CHARACTERS:
            raise CaemError(f"The query {quoted(query)} has over {MAX_CHARACTERS:,} characters. Give one sentence.")
