"""What a run tells while it trains: its sums of metrics, the progress bar, the logs, and rows for callbacks."""

import contextlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.summary import hparams
from tqdm import tqdm

from caem_jax import files
from caem_jax.config.settings import Settings
from caem_jax.errors import printable
from caem_jax.storage.run_folder import RunFolder


class Tally(NamedTuple):
    """The sums of the metrics since the last row of the log, which stay on the devices."""

    sums: Float[Any, " names"]  # NaN for a name that the steps do not report
    steps: Int[Any, ""]
    diverged_at: Int[Any, ""]  # the first step with a metric that is not finite, or 0

    @classmethod
    def from_record(cls, names: Sequence[str], record: Mapping[str, Any]) -> "Tally":
        unknown = math.nan if record.get("steps") else 0
        sums = [record.get("sums", {}).get(name, unknown) for name in names]
        return cls(np.array(sums, np.float32), np.int32(record.get("steps", 0)), np.int32(0))

    def record(self, names: Sequence[str]) -> dict[str, Any]:
        """For a checkpoint, so that a resumed run logs the same rows."""
        sums = {name: value for name, value in zip(names, self.sums.tolist(), strict=True) if not math.isnan(value)}
        return {"sums": sums, "steps": int(self.steps)}

    def means(self, names: Sequence[str]) -> dict[str, float]:
        return {name: value / int(self.steps) for name, value in self.record(names)["sums"].items()}

    def add(
        self,
        names: Sequence[str],
        report: Mapping[str, Float[Array, ""]],
        step: Int[Array, ""],
        afresh: Bool[Array, ""],
    ) -> "Tally":
        is_finite = jnp.isfinite(jnp.stack(list(report.values()))).all()
        return Tally(
            jnp.where(afresh, 0, self.sums) + jnp.stack([report.get(name, jnp.nan) for name in names]),
            jnp.where(afresh, 0, self.steps) + 1,
            jnp.where(is_finite | (self.diverged_at > 0), self.diverged_at, step),
        )


class LogRow(NamedTuple):
    """A row of a run's log, as each callback receives it.

    Attributes:
        seed: Whose row it is, since several seeds may train together.
        split: "train" for mean losses since the row before, or "val" for an epoch's scores.
        step: The steps taken so far.
        epoch: The same in epochs.
        values: The numbers by name, such as "loss", "score/factual", "examples_per_second" or "mIoU".
    """

    seed: int
    split: str
    step: int
    epoch: float
    values: dict[str, float]


class StopTraining(Exception):
    """Raise it in a callback to end that seed's training with the current epoch. The run then finishes as usual."""


Callback = Callable[[LogRow], object]


FLUSH_SECONDS = 10
# Redirected to a file, the bar is a line twice a minute.
_BAR_IN_A_FILE = {"mininterval": 30, "maxinterval": 60, "bar_format": "{l_bar}{bar:10}{r_bar}\n"}


def progress_bar(step: int, total: int, is_shown: bool) -> tqdm:
    style: dict[str, Any] = {} if sys.stderr.isatty() else _BAR_IN_A_FILE
    return tqdm(desc="Training", initial=step, total=total, unit="step", smoothing=0.05, disable=not is_shown, **style)


def _scalars(split: str, step: int, values: Mapping[str, float]) -> Event:
    tags = (f"{split}/{name.replace('@', '_at_').replace(',IoU=', '_IoU_')}" for name in values)
    scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in zip(tags, values.values(), strict=True)]
    return Event(wall_time=time.time(), step=step, summary=Summary(value=scalars))


@contextlib.contextmanager
def _writing(run: RunFolder) -> Iterator[None]:
    """An error in an open file names no file by itself."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or f"The logs in {run.path}"
        raise


def write_test_scores(run: RunFolder, step: int, splits: Mapping[str, Mapping[str, float]]) -> None:
    """For TensorBoard alone. The log has no test scores, so that nothing is chosen by them."""
    with _writing(run), contextlib.closing(EventsWriter(str(run.tensorboard / "events"), ".tests")) as board:
        for split, scores in splits.items():
            board.write_event(_scalars(split, step, scores))


class RunLog(contextlib.AbstractContextManager["RunLog"]):
    """Writes a run's log.jsonl and TensorBoard's events, from `step` on. What a killed run logged later is dropped."""

    def __init__(self, run: RunFolder, settings: Settings, step: int, active: bool) -> None:
        self._run = run
        self._active = active
        if not active:
            return
        records = [record for record in run.log() if record["step"] <= step and step > 0]
        # A score from the middle of an epoch belongs only to the run that ends there.
        self._records = [record for record in records if record["split"] != "val" or record["epoch"] % 1 == 0]
        files.write_json_lines(run.log_file, self._records)
        run.tensorboard.mkdir(exist_ok=True)
        # Not SummaryWriter: its thread dies on a full disk, and then its queue blocks training for good.
        self._board = EventsWriter(str(run.tensorboard / "events"))
        self._board.write_event(Event(wall_time=time.time(), step=step + 1, session_log=SessionLog(status="START")))
        _, of_this_run, _ = hparams(
            {key.name: printable(value) if isinstance(value, str) else value for key, value in settings.listing()}, {}
        )
        self._board.write_event(Event(wall_time=time.time(), summary=of_this_run))
        self._flushed = time.monotonic()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._active:
            with contextlib.suppress(OSError) if kind else _writing(self._run):  # The first error is the one to report.
                self.flush()
                self._board.close()

    def write(self, split: str, step: int, epoch: float, values: dict[str, float]) -> None:
        if not self._active:
            return
        self._records.append({"step": step, "epoch": round(epoch, 4), "split": split} | values)
        with _writing(self._run):
            if not files.is_remote(self._run.path):
                with open(self._run.log_file, "a") as file:
                    file.write(json.dumps(self._records[-1]) + "\n")
            self._board.write_event(_scalars(split, step, values))
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        if not self._active:
            return
        if files.is_remote(self._run.path):  # A bucket cannot append.
            files.write_json_lines(self._run.log_file, self._records)
        with _writing(self._run):
            self._board.flush()
        self._flushed = time.monotonic()
