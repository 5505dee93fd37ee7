"""Finds a SigLIP checkpoint in a folder or on the Hugging Face hub, and reads one tower's weights."""

import hashlib
import json
import pathlib
from typing import Any

import numpy as np
import safetensors

from caem_jax.errors import CaemError, import_extra

DEFAULT_MODEL = "google/siglip-base-patch16-224"
_WEIGHTS = "model.safetensors"


class Pretrained:
    """`description` holds the name and the revision: a hub commit, or a folder's checksum."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self._folder = pathlib.Path(model).expanduser()
        if self._folder.is_dir():
            model, found = str(self._folder.resolve()), self._checksum()
        elif model.count("/") == 1 and not model.startswith(("/", ".", "~")):
            self._folder = _download(model, revision)
            found = self._folder.name
        else:
            raise CaemError(f"There is no encoder at {model}. Give a SigLIP folder, or a name such as {DEFAULT_MODEL}.")
        if revision not in (None, found):
            raise CaemError(
                f"The encoder in {model} has changed since training. Put back the one of revision {revision}."
            )
        self.description = {"model": model, "revision": found}
        try:
            self._config = json.loads(self.file("config.json").read_bytes())
            if self._config["model_type"] != "siglip":
                raise ValueError(f"its type is {self._config['model_type']}")
        except (ValueError, KeyError, TypeError) as error:
            raise CaemError(
                f"{self._folder}/config.json is not a SigLIP config ({error}). Try {DEFAULT_MODEL}."
            ) from error

    def file(self, name: str) -> pathlib.Path:
        if not (self._folder / name).is_file():
            raise CaemError(f"{self._folder} has no {name}. Give a SigLIP folder as transformers saves it.")
        return self._folder / name

    def _checksum(self) -> str:
        with self.file(_WEIGHTS).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def heads(self, tower: str) -> int:
        return self._config.get(f"{tower}_config", {}).get("num_attention_heads", 12)

    def weights(self, tower: str) -> dict[str, Any]:
        """The "vision" or "text" weights by their names in the file. "layers" holds the layers', stacked."""
        prefix, in_layer = f"{tower}_model.", f"{tower}_model.encoder.layers."
        try:
            with safetensors.safe_open(self.file(_WEIGHTS), "np") as file:
                names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
                parts = [name.removeprefix(f"{in_layer}0.") for name in names if name.startswith(f"{in_layer}0.")]
                depth = sum(name.startswith(in_layer) for name in names) // len(parts)
                layers = {
                    part: np.stack([file.get_tensor(f"{in_layer}{n}.{part}") for n in range(depth)], dtype=np.float32)
                    for part in parts
                }
                rest = {
                    name.removeprefix(prefix): file.get_tensor(name).astype(np.float32)
                    for name in names
                    if not name.startswith(in_layer)
                }
        except (safetensors.SafetensorError, ZeroDivisionError, TypeError) as error:
            raise CaemError(
                f"{self._folder / _WEIGHTS} holds no readable {tower} tower ({error}). Download it again."
            ) from error
        return rest | {"layers": layers}


def _download(model: str, revision: str | None) -> pathlib.Path:
    hub = import_extra("huggingface_hub", "video", f"Downloading {model}")
    wanted = ["config.json", _WEIGHTS, "spiece.model"]
    try:
        return pathlib.Path(hub.snapshot_download(model, revision=revision, allow_patterns=wanted))
    except Exception as error:  # The hub's client has no one base class for its errors.
        raise CaemError(
            f"Could not download {model} ({str(error)[:200]}). "
            "Check the name and the network, or give a folder that holds it."
        ) from error
