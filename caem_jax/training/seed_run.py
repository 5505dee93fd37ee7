"""One seed's side of the loop: its checkpoints, its log, and its best weights."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from caem_jax import devices
from caem_jax.config.keys import RunSettings
from caem_jax.errors import Diverged
from caem_jax.models.build import Params
from caem_jax.storage.checkpoints import Checkpoints
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training.cadence import Cadence
from caem_jax.training.callbacks import Callback, LogRow, StopTraining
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
    """`label` begins its messages, where there are several seeds. `initial` gives weights to start from, by name."""

    def __init__(
        self,
        config: ConfigDict,
        folder: RunFolder,
        trainer: Trainer,
        steps_per_epoch: int,
        validate: Callable[[Params], dict[str, float]],
        label: str = "",
        callbacks: Sequence[Callback] = (),
        initial: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.config, self.folder, self.steps_per_epoch = config, folder, steps_per_epoch
        self.seed, self._cadence = RunSettings.of(config).seed, Cadence.of(config)
        self.total = self._cadence.epochs * steps_per_epoch
        self.ends_at = self.total  # or earlier, once a callback asks
        self._callbacks, self._initial = callbacks, initial
        self.failure: Diverged | None = None
        self._trainer, self._validate, self._label = trainer, validate, label

    @contextlib.contextmanager
    def checkpoints_open(self) -> Iterator[None]:
        with Checkpoints(self.folder.checkpoints, self._cadence.keep_checkpoints) as self.checkpoints:
            yield

    def resume(self) -> Progress:
        """The newest checkpoint, or a new state. `start` is then its step."""
        trainer, abstract = self._trainer, self._trainer.abstract_state
        record: dict[str, Any] = {}
        if restored := self.checkpoints.restore_newest(checkpoint_arrays(abstract, abstract.params)):
            arrays, record = restored
            state, self.best = arrays["state"], Best(arrays["best"], record["best_step"], record["best_score"])
            self.start, self.ends_at = int(jax.device_get(state.step)), record.get("ends_at", self.total)
            logger.info("%sResuming from step %d of %d", self._label, self.start, self.total)
        else:
            state = trainer.init(devices.put(np.int32(self.seed), trainer.placement.replicated))
            if self._initial:
                state = trainer.with_weights(state, self._initial)
            self.start, self.best = 0, Best(trainer.copy(state.weights))
        tally = Tally.from_record(trainer.metric_names, record.get("tally", {}))
        return state, devices.put(tally, trainer.placement.replicated)

    @contextlib.contextmanager
    def log_open(self, with_bar: bool) -> Iterator[RunLog]:
        with RunLog(self.folder, self.start, self.total, devices.is_first_process(), with_bar) as self._log:
            if self.start == 0 and self._cadence.keep_initial:
                self._choose(0, self.best.weights)
            yield self._log

    def trains_at(self, step: int) -> bool:
        return self.start < step <= self.ends_at and self.failure is None

    def is_done_at(self, step: int) -> bool:
        return self.failure is not None or max(step, self.start) >= self.ends_at

    def logs_at(self, step: int) -> bool:
        return step % self._cadence.log_every == 0 or step in (1, self.total)

    def saves_at(self, step: int) -> bool:
        every = self._cadence.checkpoint_every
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
            self._report("train", step, tally.means(self._trainer.metric_names))

    def save(self, step: int, state: TrainState) -> None:
        """Call it after `read` of the same step. At the end of an epoch it validates first."""
        if step % self.steps_per_epoch == 0:
            self._choose(step, state.weights)
        self._log.flush()
        record = {
            "config": self.config.to_dict(),
            "best_step": self.best.step,
            "best_score": self.best.score,
            "ends_at": self.ends_at,
            "tally": self._tally.record(self._trainer.metric_names),
            "precision": self._trainer.precision,
        }
        self.checkpoints.save(step, checkpoint_arrays(state, self.best.weights), record)

    def _report(self, split: str, step: int, values: dict[str, float]) -> None:
        self._log.write(split, step, step / self.steps_per_epoch, values)
        for callback in self._callbacks:
            try:
                callback(LogRow(self.seed, split, step, step / self.steps_per_epoch, dict(values)))
            except StopTraining:
                self.ends_at = min(self.ends_at, -(-step // self.steps_per_epoch) * self.steps_per_epoch)

    def _choose(self, step: int, weights: Params) -> None:
        scores, metric = self._validate(weights), self._cadence.select
        if scores[metric] > self.best.score:
            self.best = Best(self._trainer.copy(weights), step, scores[metric])
        self._report("val", step, scores)
        epoch = step // self.steps_per_epoch
        logger.info("%sEpoch %d: val %s %.2f (best %.2f)", self._label, epoch, metric, scores[metric], self.best.score)
