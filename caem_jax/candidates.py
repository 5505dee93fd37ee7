"""Which cells of a 2D map are candidates. Each is a pair of indices."""

import numpy as np
from jaxtyping import Int


def instant_pairs(clips: int) -> Int[np.ndarray, "c 2"]:
    """CAEM's pairs of instants i < j: all up to half the video, then even ones (428 at 32 clips)."""
    start, end = np.indices((clips + 1, clips + 1))
    return np.argwhere((start < end) & ((end - start <= clips // 2) | ((start % 2 == 0) & (end % 2 == 0))))


def clip_pairs(clips: int) -> Int[np.ndarray, "c 2"]:
    """Every first and last clip, first <= last."""
    return np.column_stack(np.triu_indices(clips))


def sparse_clip_pairs(clips: int) -> Int[np.ndarray, "c 2"]:
    """2D-TAN's clip pairs: the stride doubles each time the length passes 16, 32, ... (1,104 at 64)."""
    pairs = clip_pairs(clips)
    length = pairs[:, 1] - pairs[:, 0] + 1
    stride = 2 ** np.ceil(np.log2(np.maximum(length, 16) / 16)).astype(int)
    return pairs[(pairs[:, 0] % stride == 0) & (length % stride == 0)]
