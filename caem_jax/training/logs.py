"""The progress bar, log.jsonl and TensorBoard events, written by the first process."""

import contextlib
import json
import sys
from typing import Any

import tensorboardX
from tqdm import tqdm

from caem_jax import files
from caem_jax.storage.run_folder import RunFolder


class RunLog(contextlib.AbstractContextManager["RunLog"]):
    """Starts at `step`, and forgets what a killed run logged after it."""

    def __init__(self, run: RunFolder, step: int, total: int, active: bool) -> None:
        self._run, self._active = run, active
        # Redirected to a file, the bar is a line twice a minute.
        in_file: dict[str, Any] = {
            "mininterval": 30,
            "maxinterval": 60,
            "bar_format": "{l_bar}{bar:10}{r_bar}\n",
        }
        style = {} if sys.stderr.isatty() else in_file
        self._bar = tqdm(
            desc="Training",
            initial=step,
            total=total,
            unit="step",
            smoothing=0.05,
            disable=not active,
            **style,
        )
        if active:
            self._records = [record for record in run.log() if record["step"] <= step]
            self.flush()
            self._board = tensorboardX.SummaryWriter(str(run.path / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        if self._active:
            with contextlib.suppress(OSError):  # A full disk has its own message, from the checkpoint.
                self.flush()
                self._board.close()

    def advance(self, loss: float) -> None:
        self._bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        self._bar.update()

    def write(self, split: str, step: int, epoch: float, values: dict[str, float]) -> None:
        if not self._active:
            return
        self._records.append({"step": step, "epoch": round(epoch, 4), "split": split} | values)
        if not files.is_remote(self._run.path):
            with open(self._run.log_file, "a") as file:
                file.write(json.dumps(self._records[-1]) + "\n")
        for name, value in values.items():
            self._board.add_scalar(f"{split}/{name.replace('@', '_at_').replace(',IoU=', '_IoU_')}", value, step)

    def flush(self) -> None:
        """Rewrites the file whole, which is the only way to write to a bucket."""
        if self._active:
            files.write_json_lines(self._run.log_file, self._records)
