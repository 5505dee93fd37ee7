"""The models that can search, the user's choice among them, and whether the labels suffice for another."""

import collections
import contextlib
import logging
import math
import os
import posixpath
import re
import shutil
import threading
from collections.abc import Sequence

from caem_jax import files
from caem_jax.data.splits import carved_videos
from caem_jax.errors import CaemError, argument
from caem_jax.search.index.extraction import video_ids
from caem_jax.search.library import VideoLibrary
from caem_jax.web.labels.footage import VideoSnapshot
from caem_jax.web.schemas import Model, ModelComparison, NotFound, SavedLabel, Supply, counted, message_of

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
ZERO_SHOT = Model(id="zero-shot", name="Zero-shot")
COMPARISON = "comparison.json"  # written last, so a folder without it is unfinished
RUN = "run"
_CHOICE = "choice.json"

# With fewer videos, resampling them gives intervals that are far too narrow.
FEWEST_VIDEOS = 8
FEWEST_LABELS = 20
FEWEST_TO_TRAIN = 3  # videos: one each to train, to choose the weights, and to score
TEST_SHARE = 0.3  # of the videos


def supply(labels: Sequence[SavedLabel], videos: VideoSnapshot) -> Supply:
    """Says before training what the comparison with zero-shot would say about too few labels after it."""
    labelled = [videos.by_id[label.video_id] for label in labels if label.video_id and not label.problem]
    paths = [video.path for video in labelled if video.has_picture]
    names = [posixpath.splitext(path)[0] for path in paths]
    count = len(set(names))
    test_videos = carved_videos(names, TEST_SHARE, "test") if count > 1 else set()
    held_out = sum(name in test_videos for name in names)
    more_videos = math.ceil((FEWEST_VIDEOS - 0.5) / TEST_SHARE) - count
    more_labels = math.ceil((FEWEST_LABELS - held_out) / TEST_SHARE)
    needs = [f"labels in {counted(more_videos, 'more video')}"] if more_videos > 0 else []
    needs += [f"about {more_labels} more labels"] if more_labels > 0 else []
    notes = []
    if count < FEWEST_TO_TRAIN:
        notes.append(f"Training needs labels in at least {FEWEST_TO_TRAIN} videos.")
    try:
        video_ids(paths)
    except CaemError as error:
        notes.append(f"Training knows a video by its name without the suffix. {message_of(error)}")
    can_start = not notes
    if needs:
        notes.append(f"To tell whether a model beats zero-shot, you need {', and '.join(needs)}.")
    for problem, number in collections.Counter(label.problem for label in labels if label.problem).items():
        notes.append(f"Left out: {counted(number, 'label')} ({problem}).")
    if len(paths) < len(labelled):
        notes.append(f"Left out: {counted(len(labelled) - len(paths), 'label')} (the file has no picture).")
    return Supply(labels=len(paths), videos=count, enough=can_start, notes=notes)


def numbered_folders(workdir: files.Path) -> dict[int, files.Path]:
    found = {folder.name.removeprefix("model_"): folder for folder in workdir.glob("model_*")}
    return {int(number): folder for number, folder in found.items() if number.isdecimal()}


def is_finished(folder: files.Path) -> bool:
    return os.path.exists(folder / COMPARISON)  # False too for another user's model, which is closed to us


def _trained(number: int, folder: files.Path) -> Model:
    model = Model(id=folder.name, name=f"Model {number}", folder=str(folder / RUN))
    try:
        model.comparison = ModelComparison(**files.read_versioned_json(folder / COMPARISON, FORMAT_VERSION))
    except (CaemError, OSError, ValueError):
        model.problem = f"Its scores cannot be read from {folder / COMPARISON}. Delete the model, or train again."
    return model


def last_number(workdir: files.Path) -> int:
    """The highest that a model has had. It is noted, so that no later model takes a deleted one's name."""
    note = workdir / "models.json"
    known = {"last": 0, "id": ""}
    for path in (note, workdir / _CHOICE):
        with contextlib.suppress(CaemError, OSError):
            known |= files.read_versioned_json(path, FORMAT_VERSION)
    finished = [number for number, folder in numbered_folders(workdir).items() if is_finished(folder)]
    numbers = re.findall(r"\d+", f"{known['last']} {known['id']}")
    last = max([0, *finished, *map(int, numbers)])
    if last != known["last"]:
        with contextlib.suppress(OSError):
            files.write_json(note, {"format_version": FORMAT_VERSION, "last": last})
    return last


class Models:
    """Zero-shot, the model of `--model`, and those trained here.

    Attributes:
        current: The one that searches.
        warning: Why the stored choice could not be used, if it could not.
    """

    def __init__(self, workdir: files.Path, given: files.PathLike | None) -> None:
        self._workdir = workdir
        self._choice_file = workdir / _CHOICE
        self._choosing = threading.Lock()
        folder = given and os.fspath(given if files.is_on_the_hub(given) else files.absolute(given))
        self._given = (
            [Model(id="given", name=f"{os.path.basename(folder)} ({argument('model')})", folder=folder)]
            if folder
            else []
        )
        self.current = self._given[0] if self._given else ZERO_SHOT
        self.warning: str | None = None

    def all(self) -> list[Model]:
        """The newest trained model comes first."""
        folders = sorted(numbered_folders(self._workdir).items(), reverse=True)
        models = [_trained(number, folder) for number, folder in folders if is_finished(folder)]
        models += [*self._given, ZERO_SHOT]
        current = self.current
        if current.id not in [model.id for model in models]:
            gone = "Its folder has gone. It searches until you choose another model, or restart."
            models.insert(0, current.model_copy(update={"problem": gone}))
        return models

    def version(self) -> str:
        finished = (number for number, folder in numbered_folders(self._workdir).items() if is_finished(folder))
        return files.digest([self.current.id, *sorted(finished)])

    def delete(self, library: VideoLibrary, name: str) -> None:
        """If it is the one that searches, zero-shot takes over."""
        if not self._find(name).id.startswith("model_"):
            raise CaemError("Only a model that was trained here can be deleted.")
        last_number(self._workdir)
        if self.current.id == name:
            self.choose(library, ZERO_SHOT.id)
        folder = self._workdir / name
        if folder.exists():
            shutil.rmtree(folder)

    def choose(self, library: VideoLibrary, name: str) -> Model:
        with self._choosing:
            before = library.model
            model = self._find(name)
            library.use_model(model.folder)
            try:
                files.write_json(self._choice_file, {"format_version": FORMAT_VERSION, "id": name})
            except OSError:
                library.use_model(before)
                raise
            self.current = model
            self.warning = None
        return model

    def resume(self, library: VideoLibrary) -> None:
        """Uses the stored choice, unless the command line named a model."""
        last_number(self._workdir)
        if self._given or not self._choice_file.exists():
            return
        try:
            name = files.read_versioned_json(self._choice_file, FORMAT_VERSION).get("id", "")
            if name != "given":
                model = self._find(name)
                library.use_model(model.folder)
                self.current = model
        except (CaemError, OSError) as error:
            self.warning = f"Search is zero-shot, since the chosen model cannot be used. {message_of(error)}"
            logger.warning("%s", self.warning)

    def _find(self, name: str) -> Model:
        model = next((model for model in self.all() if model.id == name), None)
        if model is None:
            raise NotFound(f"{self._workdir} holds no model {name!r}. Choose another.")
        return model
