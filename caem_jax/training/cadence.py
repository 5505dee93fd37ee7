"""When a run logs, saves and chooses its weights."""

import dataclasses

from caem_jax.config.keys import Settings, key


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cadence(Settings):
    epochs: int = key("train.epochs", 50, "Passes over the training queries.", least=1)
    select: str = key(
        "train.select", "mIoU", "The val score that chooses the checkpoint.", choices=("mIoU", "balanced_recall")
    )
    keep_initial: bool = key(
        "train.keep_initial", False, "Validate before the first step too, and keep those weights if none do better."
    )
    log_every: int = key(
        "train.log_every",
        10,
        "Steps between log rows. The host reads the losses only then, and before a save.",
        least=1,
        on_resume="any",
    )
    checkpoint_every: int = key(
        "train.checkpoint_every", 0, "Steps between checkpoints, beyond one each epoch.", least=0, on_resume="any"
    )
    keep_checkpoints: int = key(
        "train.keep_checkpoints", 3, "How many checkpoints stay. 0 keeps all.", least=0, on_resume="any"
    )
