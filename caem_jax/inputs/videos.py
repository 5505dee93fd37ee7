"""Videos' running sums and tokens, cached within a memory budget."""

import threading
from collections.abc import Callable, Sequence

import cachetools
import numpy as np
from jaxtyping import Float, Int

from caem_jax.batch import Sampling, Video
from caem_jax.data.sums import Sums
from caem_jax.inputs import pooling, tca
from caem_jax.inputs.segments import cut


class VideoStore:
    """`read` gives a video's running sums. Threads may share one store."""

    def __init__(
        self,
        read: Callable[[str], Sums],
        sampling: Sampling,
        *,
        width: int,
        videos: int,
        budget_gb: float,
    ) -> None:
        self.read, self.sampling, self.width = read, sampling, width
        budget, each = int(budget_gb * 1e9), 4 * sampling.tokens * width
        # Every example reads its tokens and only an edited one its sums, so tokens get their room first.
        for_tokens = min(videos * each, budget // 2)
        self.sums_cache: cachetools.LRUCache = cachetools.LRUCache(budget - for_tokens, lambda sums: sums.nbytes)
        self.tokens_cache: cachetools.LRUCache = cachetools.LRUCache(for_tokens, lambda _: each)
        self.sums = cachetools.cached(self.sums_cache, key=str, lock=threading.Lock())(read)
        self.tokens = cachetools.cached(self.tokens_cache, key=str, lock=threading.Lock())(self._pool)

    def _pool(self, video: str) -> tuple[Float[np.ndarray, "t d"], int]:
        return pooling.pool(self.sums(video), self.sampling)

    def batch(self, videos: Sequence[str]) -> Video:
        tokens, lengths = zip(*map(self.tokens, videos), strict=True)
        return Video(np.stack(tokens), np.array(lengths, np.int32))

    def pool_edits(
        self, edits: tca.Edits, videos: Sequence[Sequence[str]], tokens: Sequence[Float[np.ndarray, "t d"]]
    ) -> Int[np.ndarray, " b"]:
        """Fills `tokens`, and returns how many are not padding. Each edit has its own video and one to borrow from."""
        sums = [self.sums(video) for pair in videos for video in pair]
        rows = np.array([len(video) - 1 for video in sums]).reshape(-1, 2)
        cuts = cut(edits, self.sampling, np.arange(rows.size).reshape(-1, 2), rows)
        pooling.pool_cuts(cuts, self.sampling, sums.__getitem__, tokens)
        return cuts.length
