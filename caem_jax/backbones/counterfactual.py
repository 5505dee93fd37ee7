"""The paper's CAF around any backbone, also one whose proposals lie on no grid."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from caem_jax.backbones.backbone import Backbone
from caem_jax.backbones.losses import Forward, Loss
from caem_jax.batch import AnyVideo, Batch, Labels, Text, by_view
from caem_jax.devices import matmul_precision
from caem_jax.paper.caf import cast, run_branches
from caem_jax.paper.heads import Proposals
from caem_jax.paper.layers import tuned_for
from caem_jax.spans import span_iou

BRANCH_NAMES = ("factual", "counterfactual")
PARTNER_IOU = 0.5
PARTNER_SCORE = 0.25  # of a span's own. A doubtful span would only drag a sure one away.


class BranchPredictions(NamedTuple):
    proposals: Proposals  # each branch's, where a slot is one place in all of them
    presence: Float[Array, " batch"]  # the branches' mean
    saliency: Float[Array, "branch batch parts"] | None


class Counterfactual(nn.Module):
    """One or two branches of a backbone. With two, the first is factual and the second counterfactual."""

    backbone: Backbone
    branches: int = 2
    dtype: str = "float32"
    platform: str | None = None  # where it runs fastest, by default JAX's own

    @nn.compact
    def __call__(self, video: AnyVideo, text: Text, moment: Float[Array, "branch batch 2"] | None = None) -> Any:
        """The head's float32 outputs, with a leading axis of branches.

        `video` has one view a branch, or no view axis, and then every branch sees the same.
        The outputs' `event` embeds `moment`, by default the whole video.
        """
        backbone = self.backbone
        video, text = cast((video, text), self.dtype)
        network = (backbone.encoder("encoders"), backbone.head("head"))
        with matmul_precision(backbone.precision), tuned_for(self.platform):
            return run_branches(*network, video, (text,), moment, self.branches, not backbone.vectorises_well)

    def loss_terms(self, batch: Batch, further: Sequence[Loss]) -> dict[str, Float[Array, "..."]]:
        """Unweighted terms: the backbone's, with one value a branch, and the `further` ones."""
        outputs = self(batch.video, batch.text, batch.labels.moment)
        labels = batch.labels

        def of_branch(outputs: Any, labels: Labels) -> dict[str, Array]:
            with jax.named_scope("losses"):
                terms = self.backbone.losses(outputs, labels)
            return {name: jnp.mean(term * labels.weight) if term.ndim else term for name, term in terms.items()}

        terms = jax.vmap(of_branch, in_axes=(0, by_view(0, None)))(outputs, labels)
        forward = Forward(outputs, jax.vmap(self.backbone.propose)(outputs), labels)
        for loss in further:
            if self.branches >= loss.least_branches:
                with jax.named_scope(loss.name):
                    term = loss(forward)
                terms[loss.name] = jnp.mean(term * labels.weight, axis=1) if term.ndim else term
        return terms

    def propose(self, video: AnyVideo, text: Text) -> Proposals:
        """Each branch's proposals for the real video."""
        return self.answer(video, text).proposals

    def answer(self, video: AnyVideo, text: Text) -> BranchPredictions:
        return predictions_of(self.backbone, self(video, text))


def predictions_of(backbone: Backbone, outputs: Any) -> BranchPredictions:
    """From the outputs of all branches."""
    proposals = jax.vmap(backbone.propose)(outputs)
    if backbone.cells is None and len(proposals.scores) > 1:
        proposals = pair_proposals(proposals)
    return BranchPredictions(
        proposals, jax.vmap(backbone.presence)(outputs).mean(axis=0), jax.vmap(backbone.saliency)(outputs)
    )


def pair_proposals(branches: Proposals) -> Proposals:
    """Gives every span of both branches a slot, in which the other branch has its partner. The factual ones lead."""
    factual, counterfactual = (Proposals(*own) for own in zip(*branches, strict=True))
    by_branch = [(factual, _partners(counterfactual, factual)), (_partners(factual, counterfactual), counterfactual)]
    return Proposals(*(jnp.stack([jnp.hstack([a[field], b[field]]) for a, b in by_branch]) for field in range(2)))


def _partners(own: Proposals, other: Proposals) -> Proposals:
    """For each span, the other branch's that best supports it, by score times IoU. Without one: itself, at score 0."""
    iou = span_iou(own.spans[:, :, None], other.spans[:, None])
    scores = other.scores[:, None]
    support = jnp.where((iou > PARTNER_IOU) & (scores >= PARTNER_SCORE * own.scores[..., None]), iou * scores, 0)
    best = support.max(axis=2)
    spans = jnp.take_along_axis(other.spans, support.argmax(axis=2)[..., None], axis=1)
    return Proposals(jnp.where(best[..., None] > 0, spans, own.spans), best)
