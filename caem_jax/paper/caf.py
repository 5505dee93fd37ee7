"""Section 3.4: the Counterfact-Adaptive Framework (CAF), with two unshared transformers and shared heads."""

from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from caem_jax.errors import CaemError, require_shapes
from caem_jax.paper import event_map
from caem_jax.paper.heads import Heads, MapOutputs, Proposals, moved_spans, proposals_of
from caem_jax.paper.layers import platform
from caem_jax.paper.transformer import Transformer


@flax.struct.dataclass
class Output:
    scores: Float[Array, "batch cells"]
    spans: Float[Array, "batch cells 2"]
    factual: Proposals
    counterfactual: Proposals  # With one branch, that is both.
    nms: float = flax.struct.field(pytree_node=False)

    @classmethod
    def of(cls, fused: Proposals, branches: Proposals, nms: float) -> "Output":
        factual, counterfactual = (Proposals(branches.spans[branch], branches.scores[branch]) for branch in (0, -1))
        return cls(fused.scores, fused.spans, factual, counterfactual, nms)


class CAEM(nn.Module):
    """The paper's two-branch network, as a Flax module.

    `init` and `apply` take `clips` [batch, tokens, width] from `pool_clips`, `words` [batch, longest, word width],
    padded, and `word_counts` [batch]. The output has the fused `scores` [batch, cells] and `spans` [batch, cells, 2].
    Its `factual` and `counterfactual` each have that branch's own `scores` and `spans`.

    Attributes:
        hidden: The width of the transformer.
        layers: Its layers.
        heads: Its attention heads.
        feed_forward: The width inside a layer.
        head_hidden: The width inside the matcher's heads.
        embedding: The width of the space in which events meet queries.
        word_classes: The classes of the masked-word head, by default as many as the authors' code has.
        dropout: The rate of dropout, which acts in `caem_loss` alone.
        tokens: The clips of a video, and so the side of the 2D map.
        branches: 2 for CAF, or 1 for a single branch that trains on TCA's output.
        weight: λ, the counterfactual branch's weight.
        offsets: Whether predicted offsets move the spans.
        nms: `top_moments` drops a span above this IoU with a better one.
        dtype: The type in which it computes. Weights and outputs stay float32.

    Example:
        model = caem_jax.CAEM(hidden=64, layers=2)
        variables = model.init(jax.random.key(0), clips, words, word_counts)
        output = model.apply(variables, clips, words, word_counts)
    """

    hidden: int = 256
    layers: int = 4
    heads: int = 8
    feed_forward: int = 512
    head_hidden: int = 256
    embedding: int = 128
    word_classes: int = 10_728
    dropout: float = 0.1
    tokens: int = 33
    branches: int = 2
    weight: float = 0.6
    offsets: bool = True
    nms: float = 0.51
    dtype: Any = "float32"

    def __call__(self, clips: Any, words: Any, word_counts: Any) -> Output:
        require_inputs(self.tokens, clips, words, word_counts)
        outputs = self.outputs(clips, words, word_counts, jnp.full((words.shape[0], 1), -1))
        spans = moved_spans(outputs, self.cells, self.offsets) / (self.tokens - 1)
        branches = proposals_of(spans, jax.nn.sigmoid(outputs.logits))
        return Output.of(self.fuse(branches), branches, self.nms)

    @nn.compact
    def outputs(self, clips: Any, words: Any, word_counts: Any, masked: Any, moments: Any = None) -> MapOutputs:
        if self.hidden % self.heads or self.branches not in (1, 2):
            raise CaemError(f"heads ({self.heads}) must divide hidden ({self.hidden}), and branches must be 1 or 2.")
        encoder = Transformer(self.hidden, self.layers, self.heads, self.feed_forward, self.dropout, name="encoders")
        anchors = self.cells / (self.tokens - 1)
        head = Heads(
            self.head_hidden, self.embedding, self.word_classes, self.dropout, anchors, self.fill_map, name="head"
        )
        video, text = cast((clips, (words, word_counts, masked)), self.dtype)
        return run_branches(encoder, head, video, text, moments, self.branches)

    @property
    def cells(self) -> Int[np.ndarray, "cells 2"]:
        """[cells, 2], each candidate's first and last token."""
        return event_map.instant_pairs(self.tokens - 1)

    @nn.nowrap
    def fill_map(self, parts: event_map.Parts) -> event_map.Cells:
        """Equation 2, from three projections of the tokens, [3, tokens, batch, width], to [cells, batch, width]."""
        return event_map.fill_map(parts, self.cells)

    @nn.nowrap
    def fuse(self, branches: Proposals) -> Proposals:
        """The fusion s + λ·s*, from `Proposals` with a leading axis of branches to those of the answer."""
        return fuse(branches, self.weight)


def require_inputs(tokens: int, clips: Any, words: Any, word_counts: Any) -> None:
    text = {"words": (words, "batch words embedding"), "word_counts": (word_counts, "batch")}
    require_shapes(clips=(clips, f"batch {tokens} width"), **text)


def cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


@jax.named_scope("branches")
def run_branches(
    encoder: nn.Module,
    head: nn.Module,
    video: Any,
    text: tuple,
    moments: Float[Any, "branch batch 2"] | None,
    branches: int,
    in_turn: bool = False,
) -> Any:
    """Equation 8, for any encoder and head: float32 outputs with a leading axis of branches, the factual one first.

    `video` has one view for each branch, or else all see the same. Each `event` embeds its moment, or the whole video.
    """
    tokens = jax.tree.leaves(video)[0]
    has_views = tokens.ndim == 4
    unshared: dict[str, Any] = {
        "variable_axes": {"params": 0, "intermediates": 0},
        "split_rngs": {"params": True, "dropout": True},
    }
    # On a CPU, mapped branches answer a third slower. Random bits follow the mapping, so training keeps it.
    if in_turn or (platform() == "cpu" and not encoder.has_rng("params") and not encoder.has_rng("dropout")):
        each = nn.scan(
            lambda module, _, view: (None, module(view, *text)),
            in_axes=0 if has_views else nn.broadcast,
            length=branches,
            unroll=0,  # No loop, even for one branch: in one, a convolution's gradient is 25 times slower on a CPU.
            **unshared,
        )
        _, encoding = each(encoder, None, video)
    else:
        axes = (0 if has_views else None, 0)
        both = nn.vmap(lambda module, view, own: module(view, *own), in_axes=axes, axis_size=branches, **unshared)
        # Given one text, the branches' kernels join in one product, for whose gradient XLA may find no GPU tiles.
        encoding = both(encoder, video, jax.tree.map(lambda x: jnp.broadcast_to(x, (branches, *x.shape)), text))
    if moments is None:
        moments = jnp.broadcast_to(jnp.array([0.0, 1.0]), (branches, tokens.shape[-3], 2))
    # The head sees one batch, with an example's branches side by side so that shards stay whole.
    joined = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), (encoding, moments))
    outputs = cast(head(*joined), jnp.float32)
    return jax.tree.map(lambda x: x.reshape(-1, branches, *x.shape[1:]).swapaxes(0, 1), outputs)


def mixed(values: Float[Any, "branch *shape"], weight: float | Float[Array, ""]) -> Float[Any, "*shape"]:
    """(s + λ·s*) / (1 + λ), on NumPy or JAX arrays."""
    return values[0] if len(values) == 1 else values[0] + weight / (1 + weight) * (values[1] - values[0])


def fuse(branches: Proposals, weight: float | Float[Array, ""], offsets: str = "average") -> Proposals:
    """Mixes the scores. Spans are mixed likewise, or stay the factual ones."""
    spans, scores = branches
    return Proposals(spans[0] if offsets == "factual" else mixed(spans, weight), mixed(scores, weight))
