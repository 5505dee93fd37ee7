"""Chooses the words that the masked-word loss hides."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int


def mask_slots(words: Any) -> Any:
    """The most words that a query of this length has masked. The word head runs on these slots only."""
    return (3 * words + 9) // 10 + 1


def masked_places(
    draws: Float[np.ndarray, "b l"], lengths: Int[np.ndarray, " b"], chance: float
) -> Int[np.ndarray, "b k"]:
    """Masks each word with `chance`: at least one, never all. -1 pads."""
    draws = np.where(np.arange(draws.shape[1]) < lengths[:, None], draws, np.inf)
    count = np.minimum(
        np.maximum((draws < chance).sum(axis=1), chance > 0), np.minimum(lengths - 1, mask_slots(lengths))
    )
    lowest = np.argsort(draws, axis=1)[:, : mask_slots(draws.shape[1])]
    return np.where(np.arange(lowest.shape[1]) < count[:, None], lowest, -1).astype(np.int32)
