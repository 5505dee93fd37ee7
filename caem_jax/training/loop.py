"""The training loop: steps, validation, checkpoints and clean stops."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

import jax
from ml_collections import ConfigDict

from caem_jax.batch import Batch
from caem_jax.data.pipeline import TrainBatches, prefetch
from caem_jax.errors import Diverged, Stopped
from caem_jax.models.build import Params
from caem_jax.storage.checkpoints import Checkpoints
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training import devices
from caem_jax.training.logs import RunLog
from caem_jax.training.preemption import stop_requests
from caem_jax.training.step import Trainer, TrainState

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Best:
    """The weights with the best val score so far. Every checkpoint carries them, so it stands alone."""

    weights: Params
    step: int = 0
    score: float = -1.0


def checkpoint_arrays(state: TrainState, best_weights: Params) -> dict[str, Any]:
    return {"state": state, "best": best_weights}


class Loop:
    def __init__(
        self,
        config: ConfigDict,
        trainer: Trainer,
        batches: TrainBatches,
        validate: Callable[[Params], dict[str, float]],
        run: RunFolder,
    ) -> None:
        self._config, self._trainer, self._batches = config, trainer, batches
        self._validate, self._run = validate, run
        self._per_epoch = batches.steps_per_epoch
        self._total = config.train.epochs * self._per_epoch

    def fit(self) -> Best:
        """Trains from the newest checkpoint, or from the start, and returns the weights chosen on val."""
        with (
            stop_requests() as should_stop,
            Checkpoints(self._run.checkpoints, self._config.train.keep_checkpoints) as saved,
        ):
            self._checkpoints = saved
            start = self._resume()
            with RunLog(self._run, start, self._total, devices.is_first_process()) as self._log:
                self._train_from(start, should_stop)
        return self._best

    def _resume(self) -> int:
        abstract = self._trainer.abstract_state
        if restored := self._checkpoints.restore_newest(checkpoint_arrays(abstract, abstract.params)):
            arrays, record = restored
            self._state = arrays["state"]
            self._best = Best(arrays["best"], record["best_step"], record["best_score"])
            logger.info("Resuming from step %d of %d", int(self._state.step), self._total)
        else:
            self._state = self._trainer.init(self._config.seed)
            self._best = Best(self._trainer.copy(self._state.weights))
        return int(self._state.step)

    def _load(self, step: int) -> Batch:
        placement = self._trainer.placement
        return devices.put(self._batches.batch(step, placement.share), placement.batch)

    def _train_from(self, start: int, should_stop: Callable[[int], bool]) -> None:
        every, unread = self._config.train.checkpoint_every, []
        with contextlib.closing(prefetch(self._load, start, self._total, self._config.data.threads)) as batches:
            for step, batch in enumerate(batches, start + 1):
                self._state, report = self._trainer.step(self._state, batch)
                unread.append((step, report))
                stopping, ends_epoch = should_stop(step) and step < self._total, step % self._per_epoch == 0
                saving = stopping or ends_epoch or (every and step % every == 0)
                # Reading a loss waits for its step, so the newest stays unread while the device works on it.
                while len(unread) > (0 if saving else 1):
                    self._record(*unread.pop(0))
                if ends_epoch:
                    self._choose(step)
                if saving:
                    self._save(step)
                if stopping:
                    self._checkpoints.wait()
                    raise Stopped(f"Stopped and saved at step {step} of {self._total}. Run the same command to resume.")

    def _record(self, step: int, report: dict[str, jax.Array]) -> None:
        values = {name: float(value) for name, value in jax.device_get(report).items()}
        if not all(map(math.isfinite, values.values())):
            steps = self._checkpoints.steps()
            kept = f"The checkpoint of step {steps[-1]} is kept" if steps else "No checkpoint had been written"
            raise Diverged(
                f"The loss or its gradient is not finite at step {step}. {kept} in {self._run.path}. "
                "Lower train.learning_rate or set train.clip_norm, in a new --workdir."
            )
        self._log.advance(values["loss"])
        if step % self._config.train.log_every == 0 or step in (1, self._total):
            self._log.write("train", step, step / self._per_epoch, values)

    def _choose(self, step: int) -> None:
        scores, metric = self._validate(self._state.weights), self._config.train.select
        if scores[metric] > self._best.score:
            self._best = Best(self._trainer.copy(self._state.weights), step, scores[metric])
        self._log.write("val", step, step / self._per_epoch, scores)
        logger.info(
            "Epoch %d: val %s %.2f (best %.2f)",
            step // self._per_epoch,
            metric,
            scores[metric],
            self._best.score,
        )

    def _save(self, step: int) -> None:
        self._log.flush()
        record = {
            "config": self._config.to_dict(),
            "best_step": self._best.step,
            "best_score": self._best.score,
        }
        self._checkpoints.save(step, checkpoint_arrays(self._state, self._best.weights), record)
