"""A model folder: all that answering queries needs, with no pickle and no training data."""

import dataclasses
import json
from typing import Any

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from caem_jax import files
from caem_jax.config import loading
from caem_jax.errors import CaemError
from caem_jax.storage import tensors

FORMAT_VERSION = 1
DESCRIPTION = "model.json"


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The dimensions that come from the data."""

    feature_width: int
    word_width: int
    word_classes: int


@dataclasses.dataclass(frozen=True)
class SavedModel:
    config: ConfigDict
    sizes: Sizes
    weights: dict[str, np.ndarray]  # by path, such as "head/boundary/kernel"
    words: list[str]
    word_vectors: Float[np.ndarray, "w e"]
    features: dict[str, Any]  # name, width and fingerprint; the extractor and the longest video, if known
    scores: dict[str, Any] = dataclasses.field(default_factory=dict)
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
    text_encoder: dict[str, Any] | None = None
    spare_weights: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # imported, never read

    def training_videos(self) -> set[str] | None:
        """Those of this run and of the model that it started from, or None if they were not recorded."""
        if "videos" not in self.origin:
            return None
        return {*self.origin["videos"].get("train", ()), *self.origin.get("init_from", {}).get("training_videos", ())}


def save_model(model: SavedModel, folder: files.PathLike) -> None:
    target = files.absolute(folder)
    ours = {DESCRIPTION, "words.json", "weights.safetensors", "words.safetensors", "spare.safetensors"}
    if target.exists() and (not target.is_dir() or {entry.name for entry in target.iterdir()} - ours):
        raise CaemError(f"{target} holds something other than a model. Choose a new or empty folder.")
    with files.atomic_folder(target) as partial:
        tensors.save(partial / "weights.safetensors", model.weights)
        tensors.save(partial / "words.safetensors", {"vectors": model.word_vectors})
        if model.spare_weights:
            tensors.save(partial / "spare.safetensors", model.spare_weights)
        files.write_text(partial / "words.json", json.dumps(model.words))
        files.write_json(partial / DESCRIPTION, describe(model))


def describe(model: SavedModel) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "config": model.config.to_dict(),
        "sizes": dataclasses.asdict(model.sizes),
        "features": model.features,
        "text_encoder": model.text_encoder,
        "scores": model.scores,
        "origin": model.origin,
    }


def load_model(folder: files.PathLike) -> SavedModel:
    """Opens a model folder, or the chosen model of a run folder."""
    path = _locate(files.absolute(folder))
    stored = files.read_versioned_json(path / DESCRIPTION, FORMAT_VERSION)
    spare = path / "spare.safetensors"
    try:
        model = SavedModel(
            config=loading.from_stored(stored["config"]),
            sizes=Sizes(**stored["sizes"]),
            weights=tensors.load(path / "weights.safetensors"),
            words=json.loads((path / "words.json").read_bytes()),
            word_vectors=tensors.load(path / "words.safetensors")["vectors"],
            features=stored["features"],
            scores=stored["scores"],
            origin=stored["origin"],
            text_encoder=stored["text_encoder"],
            spare_weights=tensors.load(spare) if spare.exists() else {},
        )
        if model.word_vectors.shape != (len(model.words), model.sizes.word_width):
            raise ValueError("its words and their vectors disagree")
    except (KeyError, TypeError, ValueError, FileNotFoundError) as error:
        raise CaemError(f"The model in {path} is incomplete ({error}). Copy or export it again.") from error
    return model


def _locate(folder: files.Path) -> files.Path:
    for candidate in (folder, folder / "model"):
        if candidate.is_dir() and (candidate / DESCRIPTION).exists():
            return candidate
    if folder.is_dir() and (folder / "config.json").exists():
        raise CaemError(
            f"The run in {folder} has not finished. Run its train command again, "
            f"or export a step of {folder / 'checkpoints'} with `caem export --step=N --model=... --output=...`."
        )
    if folder.is_dir() and (seeds := sorted(folder.glob("seed_*"))):
        raise CaemError(f"{folder} holds a run for each seed. Give one of them, such as {seeds[0]}.")
    raise CaemError(f"There is no model in {folder}. Give a run folder or an exported model folder.")
