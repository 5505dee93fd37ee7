"""CAF: unshared encoders, a shared head, the consistency loss and the fusion, for any backbone."""

from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float
from ml_collections import ConfigDict

from caem_jax.batch import AnyVideo, Batch, Labels, Text
from caem_jax.models.backbone import Backbone, Proposals
from caem_jax.models.terms import Consistency, Forward, Loss
from caem_jax.precision import products_at


def _cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


class Counterfactual(nn.Module):
    """One or two branches of a backbone. With two, the first is factual and the second counterfactual."""

    backbone: Backbone
    branches: int = 2
    temperature: float = 0.1
    dtype: str = "float32"

    @nn.compact
    def __call__(self, video: AnyVideo, text: Text, moment: Float[Array, "branch b 2"] | None = None) -> Any:
        """The head's float32 outputs, with a leading axis of branches.

        `video` has one view a branch, or no view axis, and then every branch sees the same.
        The outputs' `event` embeds `moment`, by default the whole video.
        """
        video, text = _cast((video, text), self.dtype)
        with products_at(self.backbone.precision):
            encoding = self._encode(video, text)
        if moment is None:
            moment = jnp.broadcast_to(jnp.array([0.0, 1.0]), (self.branches, text.length.shape[0], 2))
        # The head sees one batch, with an example's branches side by side so that shards stay whole.
        joined = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), (encoding, moment))
        with products_at(self.backbone.precision):
            outputs = _cast(self.backbone.head("head")(*joined), jnp.float32)
        return jax.tree.map(lambda x: x.reshape(-1, self.branches, *x.shape[1:]).swapaxes(0, 1), outputs)

    @nn.nowrap
    def _encode(self, video: AnyVideo, text: Text) -> Any:
        encoder, has_views = self.backbone.encoder("encoders"), video.tokens.ndim == 4
        unshared: dict[str, Any] = {
            "variable_axes": {"params": 0, "intermediates": 0},
            "split_rngs": {"params": True, "dropout": True},
        }
        # On a CPU, mapped branches answer a third slower. Random bits follow the mapping, so training keeps it.
        answers_on_cpu = self.backbone.on_cpu and not self.has_rng("params") and not self.has_rng("dropout")
        if self.backbone.vectorises_well and not answers_on_cpu:
            both = nn.vmap(
                lambda module, view, words: module(view, words),
                in_axes=(0 if has_views else None, 0),
                axis_size=self.branches,
                **unshared,
            )
            # Given one text, the branches' kernels join in one product, for whose gradient XLA may find no GPU tiles.
            texts = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.branches, *x.shape)), text)
            return both(encoder, video, texts)
        in_turn = nn.scan(
            lambda module, _, view: (None, module(view, text)),
            in_axes=0 if has_views else nn.broadcast,
            length=self.branches,
            unroll=0,  # No loop, even for one branch: in one, a convolution's gradient is 25 times slower on a CPU.
            **unshared,
        )
        return in_turn(encoder, None, video)[1]

    def loss_terms(self, batch: Batch, further: Sequence[Loss] | None = None) -> dict[str, Float[Array, "..."]]:
        """Unweighted terms: the backbone's, with one value a branch, and the `further` ones, by default L_CCL."""
        outputs, labels = self(batch.video, batch.text, batch.labels.moment), batch.labels

        def of_branch(outputs: Any, labels: Labels) -> dict[str, Array]:
            terms = self.backbone.losses(outputs, labels)
            return {name: jnp.mean(term * labels.weight) if term.ndim else term for name, term in terms.items()}

        by_view = Labels(0, 0, None, None, None)
        terms = jax.vmap(of_branch, in_axes=(0, by_view))(outputs, labels)
        forward = Forward(outputs, jax.vmap(self.backbone.propose)(outputs), labels)
        for loss in [Consistency(temperature=self.temperature)] if further is None else further:
            if self.branches >= loss.least_branches:
                term = loss(forward)
                terms[loss.name] = jnp.mean(term * labels.weight, axis=1) if term.ndim else term
        return terms

    def propose(self, video: AnyVideo, text: Text) -> Proposals:
        """Each branch's proposals for the real video."""
        return jax.vmap(self.backbone.propose)(self(video, text))


def total_loss(
    terms: Mapping[str, Float[Array, "..."]], weights: Mapping[str, float] | ConfigDict
) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
    """The weighted sum, and the terms in it. A term of weight 0 is left out, so jit never computes it."""
    used = {name: term.sum() for name, term in terms.items() if weights[name]}
    return sum((weights[name] * term for name, term in used.items()), jnp.zeros(())), used


def fuse(branches: Proposals, weight: float | Float[Array, ""], offsets: str = "average") -> Proposals:
    """(s + λ·s*) / (1 + λ), on NumPy or JAX arrays. Spans are averaged likewise, or stay the factual ones."""
    spans, scores = branches
    if len(scores) == 1:
        return Proposals(spans[0], scores[0])
    share = weight / (1 + weight)
    return Proposals(
        spans[0] if offsets == "factual" else spans[0] + share * (spans[1] - spans[0]),
        scores[0] + share * (scores[1] - scores[0]),
    )
