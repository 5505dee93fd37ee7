"""Loss terms that work with any backbone. Every subclass of `Loss` in this file is part of the training objective."""

import abc
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from jax import Array
from jaxtyping import Float
from ml_collections import ConfigDict

from caem_jax import losses
from caem_jax.batch import Labels
from caem_jax.config import parts, schema
from caem_jax.config.keys import Settings, fill, key, option
from caem_jax.errors import CaemError
from caem_jax.models.backbone import Backbone, Proposals

REPORTED = ("loss", "gradient_norm", "learning_rate")  # by every step, beside the terms


class Forward(NamedTuple):
    """What a loss sees of one training step, for v branches and b examples.

    Attributes:
        outputs: The head's outputs with a leading axis v. Every backbone has `event` and `query`, each [v, b, e].
        proposals: The spans [v, b, c, 2], as fractions of the video, and their scores [v, b, c].
        labels: The true `moment` [v, b, 2] in the video that each branch saw, and the other `Labels`.
    """

    outputs: Any
    proposals: Proposals
    labels: Labels


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loss(abc.ABC):
    """A further term of the objective. Name a subclass, or several, in `loss.extra`.

    A subclass is a frozen dataclass, whose fields are its options. It defines `__call__(forward)`, which takes a
    `Forward` and returns [v, b] values, one for each branch and example, or one value for the batch. The log shows the
    term under the class's name in snake case.

    Attributes:
        weight: The term's weight, which is the key `options.CLASS.weight`. 0 removes the term.
        least_branches: With fewer branches than this class variable says, the term is left out.
    """

    weight: float = option(1.0, "The term's weight.", least=0)

    least_branches: ClassVar[int] = 1

    @property
    def name(self) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    @abc.abstractmethod
    def __call__(self, forward: Forward) -> Float[Array, "..."]:
        """The unweighted term."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Consistency(Loss):
    weight: float = key("loss.consistency", 0.01, "The weight of L_CCL, which ties the branches' events.", least=0)
    temperature: float = key("loss.temperature", 0.1, "τ, the temperature of the contrastive losses.", above=0)

    least_branches = 2

    def __call__(self, forward: Forward) -> Float[Array, ""]:
        events = forward.outputs.event
        return losses.consistency_loss(events[0], events[1], forward.labels.event_id, self.temperature).mean()


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossSettings(Settings):
    extra: str = key("loss.extra", "", "Import paths of your own losses, joined by commas.", base=Loss, many=True)


def build_terms(config: ConfigDict) -> list[Loss]:
    paths = parts.paths_in(schema.declared_keys()["loss.extra"], LossSettings.of(config).extra)
    kinds = [kind for kind in Loss.__subclasses__() if kind.__module__ == __name__]
    return [fill(kind, config) for kind in (*kinds, *(parts.named("loss.extra", path) for path in paths))]


def loss_weights(config: ConfigDict, backbone: Backbone, further: Sequence[Loss]) -> dict[str, float]:
    # A class that a program has put into BACKBONES may name its terms after the keys, and declare no weights.
    weights = backbone.loss_weights or {
        name: x for name, x in config.loss.items() if name not in ("extra", "consistency")
    }
    for term in further:
        if term.name in (*weights, *REPORTED):
            raise CaemError(
                f"There is already a term named {term.name}. Rename {type(term).__name__}, or give it once."
            )
        weights[term.name] = term.weight
    return weights
