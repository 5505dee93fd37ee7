"""The optimiser and its schedule. Checkpoints depend on the shape of its chain."""

import dataclasses

import optax
from ml_collections import ConfigDict

from caem_jax.config.keys import Settings, key, same_as


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    epochs: int = same_as("train.epochs")
    learning_rate: float = key("train.learning_rate", 4e-4, "AdamW's highest learning rate.", above=0)
    schedule: str = key(
        "train.schedule", "constant", "How the rate falls after the warm-up.", choices=("constant", "cosine", "linear")
    )
    warmup_epochs: float = key("train.warmup_epochs", 0.0, "Epochs over which the rate rises.", least=0)
    weight_decay: float = key("train.weight_decay", 0.0, "AdamW's weight decay.", least=0)
    clip_norm: float = key("train.clip_norm", 0.0, "The gradient's largest norm. 0 does not clip.", least=0)
    average_epochs: float = key(
        "train.average_epochs", 0.0, "Evaluate a moving average of the weights over about this many epochs.", least=0
    )
    shard_weights: bool = key(
        "train.shard_weights", False, "Split the weights and the optimiser's state over the devices.", on_resume="any"
    )


def learning_rate(train: ConfigDict | OptimizerSettings, steps_per_epoch: int) -> optax.Schedule:
    """`train` may be a config's section of that name."""
    peak, total = train.learning_rate, train.epochs * steps_per_epoch
    warmup = min(round(train.warmup_epochs * steps_per_epoch), total // 2)
    after = {
        "constant": optax.constant_schedule(peak),
        "cosine": optax.cosine_decay_schedule(peak, total - warmup),
        "linear": optax.linear_schedule(peak, 0.0, total - warmup),
    }[train.schedule]
    if not warmup:
        return after
    return optax.join_schedules([optax.linear_schedule(peak / warmup, peak, warmup), after], [warmup])


def build_optimizer(settings: OptimizerSettings, schedule: optax.Schedule) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(),
        optax.adamw(schedule, weight_decay=settings.weight_decay),
    )
