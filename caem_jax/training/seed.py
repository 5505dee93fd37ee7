"""One seed's checkpoints, log and best weights, and the model that any of its checkpoints holds."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from caem_jax import devices, files
from caem_jax.backbones.build import Params
from caem_jax.config.settings import Settings
from caem_jax.devices import Placement
from caem_jax.errors import CaemError, Diverged, argument
from caem_jax.storage.checkpoints import Checkpoints
from caem_jax.storage.model_folder import SavedModel, flat_weights, read_saved_model
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training.logs import Callback, LogRow, RunLog, StopTraining, Tally
from caem_jax.training.step import Progress, Trainer, TrainState

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Best:
    """The weights with the best val score so far. Every checkpoint carries them, so it stands alone."""

    weights: Params
    step: int = 0
    score: float = -1.0


def checkpoint_arrays(state: TrainState, best_weights: Params) -> dict[str, Any]:
    return {"state": state, "best": best_weights}


@dataclasses.dataclass(eq=False)
class SeedRun:
    """One seed's side of the loop: it logs, validates, keeps the best weights and saves."""

    settings: Settings
    folder: RunFolder
    trainer: Trainer
    steps_per_epoch: int
    validate: Callable[[Params], dict[str, float]]
    label: str = ""  # begins its messages, where there are several seeds
    callbacks: Sequence[Callback] = ()
    initial: Mapping[str, np.ndarray] | None = None  # weights to start from, by name

    def __post_init__(self) -> None:
        self.seed = self.settings.seed
        self.total = self.settings.train.last_step(self.steps_per_epoch)
        self.ends_at = self.total  # or earlier, once a callback asks
        self.failure: Diverged | None = None
        self._last_weights: Params | None = None  # of a run that ends in the middle of an epoch

    @contextlib.contextmanager
    def opened(self) -> Iterator[Progress]:
        """Yields the newest checkpoint, or a new state. `start` is then its step."""
        with Checkpoints(self.folder.checkpoints, self.settings.train.keep_checkpoints) as self.checkpoints:
            progress = self._resume()
            with RunLog(self.folder, self.settings, self.start, devices.is_first_process()) as self._log:
                if self.start == 0 and self.settings.train.keep_initial:
                    self._choose(0, self.best.weights)
                yield progress
                # No checkpoint holds this choice, so it never becomes the best of a run that goes on.
                if self._last_weights is not None:
                    self._choose(self.ends_at, self._last_weights)

    def _resume(self) -> Progress:
        trainer = self.trainer
        abstract = trainer.abstract_state
        record: dict[str, Any] = {}
        if restored := self.checkpoints.restore_newest(checkpoint_arrays(abstract, abstract.params)):
            arrays, record = restored
            state = arrays["state"]
            self.best = Best(arrays["best"], record["best_step"], record["best_score"])
            self.start = int(jax.device_get(state.step))
            if Settings.from_stored(record["config"]).train.last_step(self.steps_per_epoch) == self.total:
                self.ends_at = record.get("ends_at", self.total)
            self._last_weights = trainer.copy(state.weights) if self._is_cut_short_at(self.start) else None
            logger.info("%sResuming from step %d of %d", self.label, self.start, self.total)
        else:
            state = trainer.init(devices.put(np.int32(self.seed), trainer.placement.replicated))
            if self.initial:
                state = trainer.with_weights(state, self.initial)
            self.start = 0
            self.best = Best(trainer.copy(state.weights))
        tally = Tally.from_record(trainer.metric_names, record.get("tally", {}))
        return state, devices.put(tally, trainer.placement.replicated)

    def in_epochs(self, step: int) -> float:
        return round(step / self.steps_per_epoch, 4) if step % self.steps_per_epoch else step // self.steps_per_epoch

    def _is_cut_short_at(self, step: int) -> bool:
        return step == self.ends_at and step % self.steps_per_epoch > 0

    def best_weights(self) -> Params:
        """Whole on every device."""
        return self.trainer.gather(self.best.weights)

    def trains_at(self, step: int) -> bool:
        return self.start < step <= self.ends_at and self.failure is None

    def is_done_at(self, step: int) -> bool:
        return self.failure is not None or max(step, self.start) >= self.ends_at

    def logs_at(self, step: int) -> bool:
        return step % self.settings.train.log_every == 0 or step in (1, self.total)

    def pauses_at(self, step: int) -> bool:
        """Whether it validates, or may save."""
        return step % self.steps_per_epoch == 0 or self._must_save_at(step)

    def _must_save_at(self, step: int) -> bool:
        every = self.settings.train.checkpoint_every
        return step == self.ends_at or (every > 0 and step % every == 0)

    def read(self, step: int, tally: Tally, pace: Mapping[str, float]) -> None:
        """Takes the fetched tally of a step that is to be logged or saved."""
        self._tally = tally
        if tally.diverged_at:
            steps = self.checkpoints.steps()
            kept = f"The checkpoint of step {steps[-1]} is kept" if steps else "No checkpoint had been written"
            self.failure = Diverged(
                f"{self.label}The loss or its gradient is not finite at step {tally.diverged_at}. {kept} in "
                f"{self.folder.path}. Lower train.learning_rate or set train.clip_norm, in a new {argument('workdir')}."
            )
        elif self.logs_at(step):
            self._report("train", step, tally.means(self.trainer.metric_names) | dict(pace))

    def pause(self, step: int, state: TrainState, is_save_due: bool) -> None:
        """Call it after `read` of the same step. It validates at the end of an epoch, and may save."""
        if step % self.steps_per_epoch == 0:
            self._choose(step, state.weights)
        if self._is_cut_short_at(step):
            self._last_weights = self.trainer.copy(state.weights)
        if not (is_save_due or self._must_save_at(step)):
            return
        self._log.flush()
        record = {
            "config": self.settings.to_json(),
            "best_step": self.best.step,
            "best_score": self.best.score,
            "ends_at": self.ends_at,
            "tally": self._tally.record(self.trainer.metric_names),
            "precision": self.trainer.precision,
        }
        self.checkpoints.save(step, checkpoint_arrays(state, self.best.weights), record)

    def _report(self, split: str, step: int, values: dict[str, float]) -> None:
        self._log.write(split, step, step / self.steps_per_epoch, values)
        for callback in self.callbacks:
            try:
                callback(LogRow(self.seed, split, step, step / self.steps_per_epoch, dict(values)))
            except StopTraining:
                self.ends_at = min(self.ends_at, -(-step // self.steps_per_epoch) * self.steps_per_epoch)

    def _choose(self, step: int, weights: Params) -> None:
        scores = self.validate(weights)
        metric = self.settings.train.select
        if scores[metric] > self.best.score:
            self.best = Best(self.trainer.copy(weights), step, scores[metric])
        self._report("val", step, scores)
        epoch = self.in_epochs(step)
        logger.info("%sEpoch %g: val %s %.2f (best %.2f)", self.label, epoch, metric, scores[metric], self.best.score)


def model_at_step(folder: files.PathLike, step: int, overrides: Mapping[str, Any] | None = None) -> SavedModel:
    """`overrides` are those that need no retraining, such as the user's own classes."""
    run = RunFolder(folder)
    run.settings()  # Refuses what is no run.
    steps = run.steps()
    if step not in steps:
        raise CaemError(
            f"{run.path} has no checkpoint of step {step}; it has {', '.join(map(str, steps)) or 'none'}. "
            "Train with train.keep_checkpoints=0 to keep them all."
        )
    blank = read_saved_model(run.assets).changed(overrides or {})
    state = Trainer(blank.settings, blank.sizes, 1, Placement(1, devices=jax.local_devices()[:1])).abstract_state
    with Checkpoints(run.checkpoints, read_only=True) as checkpoints:
        arrays, record = checkpoints.restore(step, checkpoint_arrays(state, state.params))
    origin = blank.origin | {"step": step} | {key: record[key] for key in ("precision",) if key in record}
    return dataclasses.replace(blank, weights=flat_weights(arrays["state"].weights), origin=origin)
