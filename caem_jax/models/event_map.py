"""The 2D map of candidate moments: which cells it has, how they are filled, and how they are scored."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from caem_jax.batch import Labels
from caem_jax.keys import key, same_as
from caem_jax.models import losses
from caem_jax.models.backbone import Backbone, Proposals, require_whole_heads
from caem_jax.spans import span_iou


def instant_pairs(clips: int) -> Int[np.ndarray, "cells 2"]:
    """CAEM's pairs of instants i < j: all up to half the video, then even ones (428 at 32 clips)."""
    start, end = np.indices((clips + 1, clips + 1))
    return np.argwhere((start < end) & ((end - start <= clips // 2) | ((start % 2 == 0) & (end % 2 == 0))))


def clip_pairs(clips: int) -> Int[np.ndarray, "cells 2"]:
    """Every first and last clip, first <= last."""
    return np.column_stack(np.triu_indices(clips))


def sparse_clip_pairs(clips: int) -> Int[np.ndarray, "cells 2"]:
    """2D-TAN's clip pairs: the stride doubles each time the length passes 16, 32, ... (1,104 at 64)."""
    pairs = clip_pairs(clips)
    length = pairs[:, 1] - pairs[:, 0] + 1
    stride = 2 ** np.ceil(np.log2(np.maximum(length, 16) / 16)).astype(int)
    return pairs[(pairs[:, 0] % stride == 0) & (length % stride == 0)]


def _places(cells: Int[np.ndarray, "cells 2"]) -> Int[np.ndarray, "3 cells"]:
    return np.stack([cells[:, 0], cells[:, 1], cells.sum(axis=1) // 2])


def incidence_matrix(cells: Int[np.ndarray, "cells 2"], tokens: int) -> Float[np.ndarray, "3 tokens cells"]:
    """1 where a token is a cell's start, end or middle."""
    return (np.arange(tokens)[None, :, None] == _places(cells)[:, None]).astype(np.float32)


def pooling_matrix(cells: Int[np.ndarray, "cells 2"], tokens: int) -> Float[np.ndarray, "3 tokens cells"]:
    """Like `incidence_matrix`, with the mean over the cell in place of its middle. Its two ends count half."""
    starts, ends, _ = incidence_matrix(cells, tokens)
    inside = np.cumsum(starts - ends, axis=0) + (ends - starts) / 2
    return np.stack([starts, ends, inside / inside.sum(axis=0)])


def mix_parts(
    parts: Float[Array, "3 tokens batch hidden"], shares: Float[np.ndarray, "3 tokens cells"]
) -> Float[Array, "cells batch hidden"]:
    """For each cell, the sum of all parts weighted by its shares."""
    return jnp.tensordot(shares.transpose(2, 0, 1).astype(parts.dtype), parts, axes=2)


def fill_map(
    parts: Float[Array, "3 tokens batch hidden"], cells: Int[np.ndarray, "cells 2"]
) -> Float[Array, "cells batch hidden"]:
    """For each cell (i, j): part 0 at i, plus part 1 at j, plus part 2 at the middle (equation 2).

    Cells lead, so that neither this nor its gradient transposes the model's largest arrays.
    """
    places = _places(cells)
    incidence = incidence_matrix(cells, parts.shape[1])

    @jax.custom_vjp
    def gather(parts: Array) -> Array:
        start, end, middle = (jnp.take(parts[n], at, axis=0, mode="clip") for n, at in enumerate(places))
        return start + end + middle

    # Inference fuses the gathers into what follows. Training would store each, and scatter their gradients,
    # so there the same sum is a product with the cells' incidence matrix.
    gather.defvjp(
        lambda parts: (mix_parts(parts, incidence), None),
        lambda _, gradient: (jnp.tensordot(incidence.astype(gradient.dtype), gradient, axes=1),),
    )
    return gather(parts)


class MapOutputs(NamedTuple):
    logits: Float[Array, "batch cells"]
    offsets: Float[Array, "batch cells 2"]  # in steps between tokens
    boundaries: Float[Array, "batch 3 tokens"]
    similarity: Float[Array, "batch cells"]  # the cosine of the query's and each cell's embedding
    event: Float[Array, "batch embedding"]
    query: Float[Array, "batch embedding"]
    word_logits: Float[Array, "batch masked classes"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MapBackbone(Backbone):
    """Losses and decoding for a head that returns `MapOutputs`."""

    heads: int = key("model.heads", 8, "Attention heads.", least=1)
    feed_forward: int = key("model.feed_forward", 512, "The width inside a transformer layer.", least=1)
    head_hidden: int = key("model.head_hidden", 256, "The width inside a head.", least=1)
    embedding: int = key("model.embedding", 128, "The width of the space in which events meet queries.", least=1)
    word_classes: int = key("model.word_classes", 0, "Classes of the word head. 0 counts the training words.", least=0)
    offsets: bool = key("model.offsets", True, "Whether predicted offsets move the spans.")
    temperature: float = same_as("loss.temperature", 0.1)
    as_printed: bool = key(
        "loss.as_printed",
        False,
        "Use equations 5 to 7 as printed. For the paper's sum, also set loss.score to 1 and loss.boundary to 0.",
    )
    consensus: bool = key(
        "model.consensus", False, "Score a span by its chance of a hit. This replaces L_ms, printed or not."
    )
    score_weight: float = key("loss.score", 10.0, "The weight of L_ms, the matching score's loss.", least=0)
    offset_weight: float = key("loss.offset", 1.0, "The weight of L_rlm, the offsets' loss.", least=0)
    boundary_weight: float = key("loss.boundary", 0.4, "The weight of the boundary loss.", least=0)
    contrast_weight: float = key("loss.contrast", 0.1, "The weight of L_cl, the contrastive loss.", least=0)
    word_weight: float = key("loss.word", 0.1, "The weight of L_mlm, the masked-word loss.", least=0)

    def check(self) -> None:
        require_whole_heads(self.hidden, self.heads)

    @property
    def cells(self) -> Int[np.ndarray, "cells 2"]:
        return instant_pairs(self.clips)

    def anchors(self, outputs: MapOutputs) -> Float[Array, "batch cells 2"]:
        return jnp.broadcast_to(jnp.asarray(self.cells / self.clips, jnp.float32), outputs.offsets.shape)

    def _moved(self, outputs: MapOutputs) -> Float[Array, "batch cells 2"]:
        """Spans in steps between tokens."""
        return self.anchors(outputs) * self.clips + (outputs.offsets if self.offsets else 0)

    def losses(self, outputs: MapOutputs, labels: Labels) -> dict[str, Float[Array, "*batch"]]:
        moments = labels.moments * self.clips
        moved = self._moved(outputs)
        anchors = self.anchors(outputs)
        iou = span_iou(anchors[:, None], labels.moments[:, :, None])
        targets = jax.vmap(losses.boundary_targets, (1, None), 1)(moments, self.clips + 1)
        targets = jnp.where(labels.is_moment[..., None, None], targets, 0)
        # A cell moves to the moment that it overlaps most, or else to the nearest.
        gap = jnp.abs(anchors[:, None] - labels.moments[:, :, None]).sum(axis=-1)
        fit = jnp.where(labels.is_moment[..., None], jnp.where(iou > 0, iou, -gap), -jnp.inf)
        own_moment = jnp.take_along_axis(moments, fit.argmax(axis=1)[..., None], axis=1)
        if self.as_printed:
            score = losses.overlap_loss(outputs.logits, iou.max(axis=1))
            offset = losses.printed_offset_loss(moved / self.clips, own_moment / self.clips)
        else:
            near = (targets[:, :, 0, self.cells[:, 0]] >= 0.4) & (targets[:, :, 1, self.cells[:, 1]] >= 0.4)
            # Both ends of a very short moment can share one token, which is no candidate.
            near = jnp.where(near.any(axis=2, keepdims=True), near, jax.vmap(losses.best_cell)(iou))
            score = losses.score_loss(outputs.logits, moved, moments)
            offset = losses.offset_loss(moved, own_moment, (near & labels.is_moment[..., None]).any(axis=1))
        if self.consensus:
            score = losses.mean_over_moments(
                lambda moment: losses.choice_loss(outputs.logits, span_iou(anchors, moment[:, None])), labels
            )
        terms = {
            "score": score,
            "boundary": losses.boundary_loss(outputs.boundaries, targets.max(axis=1)),
            "contrast": losses.contrast_loss(
                outputs.query, outputs.event, outputs.similarity, iou, labels.video_id, self.temperature
            ),
            "word": losses.word_loss(outputs.word_logits, labels.word_class),
        }
        return terms | ({"offset": offset} if self.offsets else {})

    def target_cell(self, moment: Float[Array, "batch 2"]) -> Bool[Array, "batch cells"]:
        return losses.best_cell(span_iou(moment[:, None], jnp.asarray(self.cells / self.clips, jnp.float32)[None]))

    def propose(self, outputs: MapOutputs) -> Proposals:
        spans = self._moved(outputs) / self.clips
        return Proposals(spans, jnp.where(spans[..., 1] > spans[..., 0], self._scores(outputs.logits), 0))

    def _scores(self, logits: Float[Array, "batch cells"]) -> Float[Array, "batch cells"]:
        if not self.consensus:
            return jax.nn.sigmoid(logits)
        # The chance of a hit: every cell votes, with its probability, for those that overlap it by over half.
        agree = span_iou(self.cells[:, None], self.cells[None]) > 0.5
        return jnp.minimum(jnp.matmul(jax.nn.softmax(logits), agree.astype(np.float32), precision="highest"), 1)
