"""The cells of our other maps, and what the backbones with the paper's map and losses share."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from caem_jax.backbones import losses
from caem_jax.backbones.backbone import Backbone, require_whole_heads
from caem_jax.batch import Labels
from caem_jax.keys import key, same_as
from caem_jax.paper.caf import CAEM
from caem_jax.paper.event_map import incidence_matrix, instant_pairs
from caem_jax.paper.heads import MapOutputs, Proposals, moved_spans, proposals_of
from caem_jax.paper.losses import TEMPERATURE, WEIGHTS, matcher_terms
from caem_jax.spans import span_iou


def clip_pairs(clips: int) -> Int[np.ndarray, "cells 2"]:
    """Every first and last clip, first <= last."""
    return np.column_stack(np.triu_indices(clips))


def sparse_clip_pairs(clips: int) -> Int[np.ndarray, "cells 2"]:
    """2D-TAN's clip pairs: the stride doubles each time the length passes 16, 32, ... (1,104 at 64)."""
    pairs = clip_pairs(clips)
    length = pairs[:, 1] - pairs[:, 0] + 1
    stride = 2 ** np.ceil(np.log2(np.maximum(length, 16) / 16)).astype(int)
    return pairs[(pairs[:, 0] % stride == 0) & (length % stride == 0)]


def pooling_matrix(cells: Int[np.ndarray, "cells 2"], tokens: int) -> Float[np.ndarray, "3 tokens cells"]:
    """Like `incidence_matrix`, with the mean over the cell in place of its middle. Its two ends count half."""
    starts, ends, _ = incidence_matrix(cells, tokens)
    inside = np.cumsum(starts - ends, axis=0) + (ends - starts) / 2
    return np.stack([starts, ends, inside / inside.sum(axis=0)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class MapBackbone(Backbone):
    """Losses and decoding for a head that returns `MapOutputs`."""

    heads: int = key("model.heads", CAEM.heads, "Attention heads.", least=1)
    feed_forward: int = key("model.feed_forward", CAEM.feed_forward, "The width inside a transformer layer.", least=1)
    head_hidden: int = key("model.head_hidden", CAEM.head_hidden, "The width inside a head.", least=1)
    embedding: int = key(
        "model.embedding", CAEM.embedding, "The width of the space in which events meet queries.", least=1
    )
    word_classes: int = key("model.word_classes", 0, "Classes of the word head. 0 counts the training words.", least=0)
    offsets: bool = key("model.offsets", True, "Whether predicted offsets move the spans.")
    temperature: float = same_as("loss.temperature", TEMPERATURE)
    as_printed: bool = key(
        "loss.as_printed", False, "Use equations 5 to 7 as printed. The variant printed also sets the weights."
    )
    consensus: bool = key(
        "model.consensus", False, "Score a span by its chance of a hit. This replaces L_ms, printed or not."
    )
    score_weight: float = key("loss.score", WEIGHTS["score"], "The weight of L_ms, the matching score's loss.", least=0)
    offset_weight: float = key("loss.offset", WEIGHTS["offset"], "The weight of L_rlm, the offsets' loss.", least=0)
    boundary_weight: float = key("loss.boundary", WEIGHTS["boundary"], "The weight of the boundary loss.", least=0)
    contrast_weight: float = key(
        "loss.contrast", WEIGHTS["contrast"], "The weight of L_cl, the contrastive loss.", least=0
    )
    word_weight: float = key("loss.word", WEIGHTS["word"], "The weight of L_mlm, the masked-word loss.", least=0)

    def check(self) -> None:
        require_whole_heads(self.hidden, self.heads)

    @property
    def cells(self) -> Int[np.ndarray, "cells 2"]:
        return instant_pairs(self.clips)

    def anchors(self, outputs: MapOutputs) -> Float[Array, "batch cells 2"]:
        return jnp.broadcast_to(jnp.asarray(self.cells / self.clips, jnp.float32), outputs.offsets.shape)

    def losses(self, outputs: MapOutputs, labels: Labels) -> dict[str, Float[Array, "*batch"]]:
        moved = moved_spans(outputs, self.cells, self.offsets)
        targets = losses.targets_of_all(labels, moved, self.cells, self.clips + 1)
        ids = (labels.word_class, labels.video_id)
        terms = matcher_terms(outputs, moved, targets, *ids, self.temperature, self.as_printed)
        if self.consensus:
            anchors = self.anchors(outputs)
            terms["score"] = losses.mean_over_moments(
                lambda moment: losses.choice_loss(outputs.logits, span_iou(anchors, moment[:, None])), labels
            )
        if not self.offsets:
            del terms["offset"]
        return terms

    def propose(self, outputs: MapOutputs) -> Proposals:
        return proposals_of(moved_spans(outputs, self.cells, self.offsets) / self.clips, self._scores(outputs.logits))

    def _scores(self, logits: Float[Array, "batch cells"]) -> Float[Array, "batch cells"]:
        if not self.consensus:
            return jax.nn.sigmoid(logits)
        # The chance of a hit: every cell votes, with its probability, for those that overlap it by over half.
        agree = span_iou(self.cells[:, None], self.cells[None]) > 0.5
        return jnp.minimum(jnp.matmul(jax.nn.softmax(logits), agree.astype(np.float32), precision="highest"), 1)
