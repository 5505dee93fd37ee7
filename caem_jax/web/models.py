"""The models that can search, and the user's choice among them."""

import logging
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


def numbered_folders(workdir: files.Path) -> dict[int, files.Path]:
    found = {folder.name.removeprefix("model_"): folder for folder in workdir.glob("model_*")}
    return {int(number): folder for number, folder in found.items() if number.isdecimal()}


class Models:
    """Zero-shot, the model of `--model`, and those trained here.

    Attributes:
        current: The one that searches.
        warning: Why the stored choice could not be used, if it could not.
    """

    def __init__(self, workdir: files.Path, given: files.PathLike | None) -> None:
        self._workdir, self._choice_file, self._choosing = workdir, workdir / "choice.json", threading.Lock()
        folder = given and files.absolute(given)
        self._given = [Model(id="given", name=f"{folder.name} (--model)", folder=str(folder))] if folder else []
        self.current = self._given[0] if self._given else ZERO_SHOT
        self.warning: str | None = None

    def all(self) -> list[Model]:
        """The newest trained model comes first."""
        trained = []
        for number, folder in sorted(numbered_folders(self._workdir).items(), reverse=True):
            if (folder / COMPARISON).exists():
                comparison = Comparison(**files.read_versioned_json(folder / COMPARISON, FORMAT_VERSION))
                trained.append(
                    Model(id=folder.name, name=f"Model {number}", folder=str(folder / RUN), comparison=comparison)
                )
        return [*trained, *self._given, ZERO_SHOT]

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
        if self._given or not self._choice_file.exists():
            return
        try:
            if (name := files.read_versioned_json(self._choice_file, FORMAT_VERSION)["id"]) != "given":
                library.use_model((model := self._find(name)).folder)
                self.current = model
        except (CaemError, OSError) as error:
            self.warning = f"Search is zero-shot, since the chosen model cannot be used. {message_of(error)}"
            logger.warning("%s", self.warning)

    def _find(self, name: str) -> Model:
        if (model := next((model for model in self.all() if model.id == name), None)) is None:
            raise NotFound(f"{self._workdir} holds no model {name!r}. Choose another.")
        return model
