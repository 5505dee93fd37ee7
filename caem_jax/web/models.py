"""The models that can search, and the user's choice among them."""

import contextlib
import logging
import os
import re
import shutil
import threading

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.search.library import VideoLibrary
from caem_jax.web.errors import NotFound, message_of
from caem_jax.web.schemas import Comparison, Model

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
ZERO_SHOT = Model(id="zero-shot", name="Zero-shot")
COMPARISON = "comparison.json"  # written last, so a folder without it is unfinished
RUN = "run"
_CHOICE = "choice.json"


def numbered_folders(workdir: files.Path) -> dict[int, files.Path]:
    found = {folder.name.removeprefix("model_"): folder for folder in workdir.glob("model_*")}
    return {int(number): folder for number, folder in found.items() if number.isdecimal()}


def is_finished(folder: files.Path) -> bool:
    return os.path.exists(folder / COMPARISON)  # False too for another user's model, which is closed to us


def _trained(number: int, folder: files.Path) -> Model:
    model = Model(id=folder.name, name=f"Model {number}", folder=str(folder / RUN))
    try:
        model.comparison = Comparison(**files.read_versioned_json(folder / COMPARISON, FORMAT_VERSION))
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
    if (last := max([0, *finished, *map(int, numbers)])) != known["last"]:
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
        self._workdir, self._choice_file, self._choosing = workdir, workdir / _CHOICE, threading.Lock()
        folder = given and files.absolute(given)
        self._given = [Model(id="given", name=f"{folder.name} (--model)", folder=str(folder))] if folder else []
        self.current = self._given[0] if self._given else ZERO_SHOT
        self.warning: str | None = None

    def all(self) -> list[Model]:
        """The newest trained model comes first."""
        folders = sorted(numbered_folders(self._workdir).items(), reverse=True)
        models = [_trained(number, folder) for number, folder in folders if is_finished(folder)]
        models += [*self._given, ZERO_SHOT]
        if (current := self.current).id not in [model.id for model in models]:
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
        if (folder := self._workdir / name).exists():
            shutil.rmtree(folder)

    def choose(self, library: VideoLibrary, name: str) -> Model:
        with self._choosing:
            before = library.model
            library.use_model((model := self._find(name)).folder)
            try:
                files.write_json(self._choice_file, {"format_version": FORMAT_VERSION, "id": name})
            except OSError:
                library.use_model(before)
                raise
            self.current, self.warning = model, None
        return model

    def resume(self, library: VideoLibrary) -> None:
        """Uses the stored choice, unless the command line named a model."""
        last_number(self._workdir)
        if self._given or not self._choice_file.exists():
            return
        try:
            if (name := files.read_versioned_json(self._choice_file, FORMAT_VERSION).get("id", "")) != "given":
                library.use_model((model := self._find(name)).folder)
                self.current = model
        except (CaemError, OSError) as error:
            self.warning = f"Search is zero-shot, since the chosen model cannot be used. {message_of(error)}"
            logger.warning("%s", self.warning)

    def _find(self, name: str) -> Model:
        if (model := next((model for model in self.all() if model.id == name), None)) is None:
            raise NotFound(f"{self._workdir} holds no model {name!r}. Choose another.")
        return model
