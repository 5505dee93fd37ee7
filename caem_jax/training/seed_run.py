"""One seed's side of the loop: its checkpoints, its log, and its best weights."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from caem_jax import devices
from caem_jax.errors import Diverged
from caem_jax.models.build import Params
from caem_jax.storage.checkpoints import Checkpoints
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training.group import Progress
from caem_jax.training.logs import RunLog
from caem_jax.training.step import Trainer, TrainState
from caem_jax.training.tally import Tally

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Best:
    """The weights with the best val score so far. Every checkpoint carries them, so it stands alone."""

    weights: Params
    step: int = 0
    score: float = -1.0


def checkpoint_arrays(state: TrainState, best_weights: Params) -> dict[str, Any]:
    return {"state": state, "best": best_weights}


class SeedRun:
    """`label` begins its messages, where there are several seeds."""

    def __init__(
        self,
        config: ConfigDict,
        folder: RunFolder,
        trainer: Trainer,
        steps_per_epoch: int,
        validate: Callable[[Params], dict[str, float]],
        label: str = "",
    ) -> None:
        self.config, self.folder, self.steps_per_epoch = config, folder, steps_per_epoch
        self.total = config.train.epochs * steps_per_epoch
        self.failure: Diverged | None = None
        self._trainer, self._validate, self._label = trainer, validate, label

    @contextlib.contextmanager
    def checkpoints_open(self) -> Iterator[None]:
        with Checkpoints(self.folder.checkpoints, self.config.train.keep_checkpoints) as self.checkpoints:
            yield

    def resume(self) -> Progress:
        """The newest checkpoint, or a new state. `start` is then its step."""
        trainer, abstract = self._trainer, self._trainer.abstract_state
        record: dict[str, Any] = {}
        if restored := self.checkpoints.restore_newest(checkpoint_arrays(abstract, abstract.params)):
            arrays, record = restored
            state, self.best = arrays["state"], Best(arrays["best"], record["best_step"], record["best_score"])
            self.start = int(jax.device_get(state.step))
            logger.info("%sResuming from step %d of %d", self._label, self.start, self.total)
        else:
            state = trainer.init(devices.put(np.int32(self.config.seed), trainer.placement.replicated))
            self.start, self.best = 0, Best(trainer.copy(state.weights))
        tally = Tally.from_record(trainer.metric_names, record.get("tally", {}))
        return state, devices.put(tally, trainer.placement.replicated)

    @contextlib.contextmanager
    def log_open(self, with_bar: bool) -> Iterator[RunLog]:
        with RunLog(self.folder, self.start, self.total, devices.is_first_process(), with_bar) as self._log:
            yield self._log

    def trains_at(self, step: int) -> bool:
        return self.start < step and self.failure is None

    def logs_at(self, step: int) -> bool:
        return step % self.config.train.log_every == 0 or step in (1, self.total)

    def saves_at(self, step: int) -> bool:
        every = self.config.train.checkpoint_every
        return step % self.steps_per_epoch == 0 or (every > 0 and step % every == 0)

    def read(self, step: int, tally: Tally) -> None:
        """Takes the fetched tally of a step that is to be logged or saved."""
        self._tally = tally
        if tally.diverged_at:
            steps = self.checkpoints.steps()
            kept = f"The checkpoint of step {steps[-1]} is kept" if steps else "No checkpoint had been written"
            self.failure = Diverged(
                f"{self._label}The loss or its gradient is not finite at step {tally.diverged_at}. "
                f"{kept} in {self.folder.path}. Lower train.learning_rate or set train.clip_norm, in a new --workdir."
            )
        elif self.logs_at(step):
            self._log.write("train", step, step / self.steps_per_epoch, tally.means(self._trainer.metric_names))

    def save(self, step: int, state: TrainState) -> None:
        """Call it after `read` of the same step. At the end of an epoch it validates first."""
        if step % self.steps_per_epoch == 0:
            self._choose(step, state.weights)
        self._log.flush()
        record = {
            "config": self.config.to_dict(),
            "best_step": self.best.step,
            "best_score": self.best.score,
            "tally": self._tally.record(self._trainer.metric_names),
            "precision": self._trainer.precision,
        }
        self.checkpoints.save(step, checkpoint_arrays(state, self.best.weights), record)

    def _choose(self, step: int, weights: Params) -> None:
        scores, metric = self._validate(weights), self.config.train.select
        if scores[metric] > self.best.score:
            self.best = Best(self._trainer.copy(weights), step, scores[metric])
        self._log.write("val", step, step / self.steps_per_epoch, scores)
        epoch = step // self.steps_per_epoch
        logger.info("%sEpoch %d: val %s %.2f (best %.2f)", self._label, epoch, metric, scores[metric], self.best.score)
