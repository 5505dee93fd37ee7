"""The one place where the branches' proposals are fused and ranked."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Real
from ml_collections import ConfigDict

from caem_jax.config.keys import Settings, key
from caem_jax.metrics import RANKS
from caem_jax.models.backbone import Proposals
from caem_jax.models.counterfactual import fuse
from caem_jax.spans import rank_moments, suppress

TOP_K = max(RANKS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ranking(Settings):
    weight: float = key("caf.weight", 0.6, "λ, the counterfactual branch's weight.", least=0, at_inference=True)
    offsets: str = key(
        "caf.offsets",
        "average",
        "Whether both branches' offsets move a span, or the factual one's alone.",
        choices=("average", "factual"),
        at_inference=True,
    )
    nms: float = key(
        "eval.nms", 0.51, "A span is dropped above this IoU with a better one.", least=0, most=1, at_inference=True
    )

    def fused(self, branches: Proposals) -> Proposals:
        return fuse(branches, self.weight, self.offsets)

    def in_seconds(
        self, branches: Proposals, durations: Real[np.ndarray, " b"], top_k: int
    ) -> Float[np.ndarray, "b k 3"]:
        """The best moments of proposals that are on the host."""
        spans, scores = map(np.asarray, self.fused(branches))
        return rank_moments(spans, scores, durations, self.nms, top_k)


def top_moments(config: ConfigDict | Ranking, branches: Any, weight: Any) -> Float[jax.Array, "b k 3"]:
    """Fuses the branches' proposals with λ = `weight` and applies NMS, on the device. Times are fractions."""
    ranking = Ranking.of(config)
    spans, scores = fuse(branches, weight, ranking.offsets)
    return suppress(spans.clip(0, 1), scores, ranking.nms, TOP_K)
