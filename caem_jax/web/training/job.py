"""Starts, follows and cancels the process that trains on the labels."""

import contextlib
import logging
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from posixpath import splitext

import jax

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.files import shown
from caem_jax.readers.sheet import ROLES
from caem_jax.search.library import VideoLibrary
from caem_jax.web.schemas import Conflict, LabelList, SavedLabel, Training, message_of
from caem_jax.web.training.models import FEWEST_TO_TRAIN, is_finished, last_number, numbered_folders

logger = logging.getLogger(__name__)

LABELS = "labels.json"
FEATURES = "features.hdf5"
_LOST = "The last training was lost, since the server ended before it did. Train again."


class TrainingJob:
    """One training at a time. Each gets a numbered folder, which stays only if it finishes."""

    def __init__(self, workdir: files.Path) -> None:
        self._workdir = workdir
        self._lock = threading.Lock()
        self._cancelled = threading.Event()
        self._is_closing = False
        self._thread: threading.Thread | None = None
        self._process: subprocess.Popen[str] | None = None
        self.status = Training()
        self._under_way = workdir / ".training"  # It outlives a server that ends in the middle.
        if self._under_way.exists():
            with contextlib.suppress(CaemError, OSError), files.locked(workdir / ".training.lock", "busy"):
                self._under_way.unlink()
                self.status = Training(state="cancelled", message=_LOST)

    def start(self, library: VideoLibrary, labels: LabelList) -> Training:
        if not labels.supply.enough:
            is_few = labels.supply.videos < FEWEST_TO_TRAIN
            opening = "There are too few labels to train." if is_few else "Training cannot start."
            raise CaemError(f"{opening} {' '.join(labels.supply.notes)}")
        seen = {video.id for video in library.videos() if video.has_picture}
        usable = [label for label in labels.labels if label.video_id in seen and not label.problem]
        with self._lock:
            if self.status.state == "running":
                raise Conflict("A model is being trained already. Wait for it, or cancel it.")
            self._cancelled.clear()
            self.status = started = Training(state="running", message="Preparing the labels and the features")
            self._thread = threading.Thread(target=self._run, args=(library, usable), name="training", daemon=True)
            self._thread.start()
        return started

    def forget_outcome(self) -> None:
        with self._lock:
            if self.status.state != "running":
                self.status = Training()

    def cancel(self, is_closing: bool = False) -> Training:
        with self._lock:
            self._is_closing = is_closing
            self._cancelled.set()
            if self._process:
                self._process.kill()
        if self._thread:
            self._thread.join(30)
        return self.status

    def _run(self, library: VideoLibrary, labels: Sequence[SavedLabel]) -> None:
        busy = "Another server is training on these labels. Wait for it."
        try:
            with files.locked(self._workdir / ".training.lock", busy):
                self._remove_unfinished()
                number = max([last_number(self._workdir), *numbered_folders(self._workdir)]) + 1
                self._under_way.touch()
                try:
                    self._train(library, labels, self._workdir / f"model_{number}")
                finally:
                    if not self._is_closing:
                        self._under_way.unlink()
                    self._remove_unfinished()
                last_number(self._workdir)
            outcome = Training(state="finished", message=f"Model {number} is ready.")
        except Exception as error:
            outcome = Training(state="cancelled", message="Training was cancelled.")
            if not self._cancelled.is_set():
                logger.error("%s", message_of(error), exc_info=not isinstance(error, CaemError | OSError))
                outcome = Training(state="failed", message=message_of(error))
        self.status = outcome

    def _train(self, library: VideoLibrary, labels: Sequence[SavedLabel], folder: files.Path) -> None:
        folder.mkdir(0o700)  # It will hold sentences and rows of videos.
        # Copies of one video share an id, and so one path: they cannot fall into different splits.
        paths = {label.video_id: library.video(label.video_id).path for label in labels if label.video_id}
        library.write_features(folder / FEATURES, paths.values())
        rows = [label.model_dump() | {"video": shown(splitext(paths[label.video_id or ""])[0])} for label in labels]
        files.write_json(folder / LABELS, [{key: row[key] for key in ROLES} for row in rows])
        command = [sys.executable, "-P", "-m", "caem_jax.api.page_trainer", str(folder)]
        log = self._workdir / "training.log"
        with open(log, "wb") as errors, self._lock:
            if self._cancelled.is_set():
                raise CaemError("Cancelled.")
            # The trainer ends when its input does, so it cannot outlive a server that is killed.
            self._process = process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=os.environ | _share_of_the_accelerator(),
                process_group=0,
            )
            os.setpriority(os.PRIO_PROCESS, process.pid, 19)  # Searches come first.
        problem = f"Training ended unexpectedly. See {log}."
        with process:
            for line in process.stdout or ():
                with contextlib.suppress(ValueError):
                    news = Training.model_validate_json(line)
                    if news.state == "failed":
                        problem = news.message
                    else:
                        self.status = news
            process.wait()
        if not is_finished(folder):
            raise CaemError(problem)

    def _remove_unfinished(self) -> None:
        for folder in numbered_folders(self._workdir).values():
            if not is_finished(folder):
                shutil.rmtree(folder, ignore_errors=True)


def _share_of_the_accelerator() -> dict[str, str]:
    """A TPU admits one process, which is the server. Of a GPU's memory, JAX would ask for three quarters."""
    return {"JAX_PLATFORMS": "cpu"} if jax.default_backend() == "tpu" else {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
