"""A model folder: all that answering queries needs, with no pickle and no training data."""

import contextlib
import dataclasses
import hashlib
import json
from typing import Any

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from caem_jax import files
from caem_jax.config import loading
from caem_jax.errors import CaemError
from caem_jax.storage import tensors
from caem_jax.storage.output_kinds import MODEL, MODEL_FILES
from caem_jax.storage.outputs import RUN

FORMAT_VERSION = 2  # 2 added checksums, and the videos of each split
_REMEDY = "Copy or export it again. For a run, its train command rebuilds it."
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


def save_model(model: SavedModel, folder: files.PathLike, overwrite: bool = False) -> None:
    """Other files in the folder stay. `overwrite` lets it replace files of these names that are not a model of ours."""
    target = files.resolved(folder)
    present = {entry.name for entry in target.iterdir()} if target.is_dir() else set()
    is_alone = present <= set(MODEL_FILES)
    if (target.exists() and not target.is_dir()) or (present and not overwrite and not MODEL.wrote(target)):
        raise CaemError(f"{target} holds something other than a model. Choose a new or empty folder.")
    with files.atomic_folder(target) if is_alone else contextlib.nullcontext(target) as partial:
        tensors.save(partial / "weights.safetensors", model.weights)
        tensors.save(partial / "words.safetensors", {"vectors": model.word_vectors})
        if model.spare_weights:
            tensors.save(partial / "spare.safetensors", model.spare_weights)
        else:
            (partial / "spare.safetensors").unlink(missing_ok=True)
        files.write_text(partial / "words.json", json.dumps(model.words))
        checksums = {name: _checksum(partial / name) for name in MODEL_FILES[1:] if (partial / name).exists()}
        files.write_json(partial / DESCRIPTION, describe(model) | {"checksums": checksums})


def _checksum(path: files.Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]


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
        for name in MODEL_FILES[1:] if stored["format_version"] > 1 else ():
            expected = stored["checksums"].get(name)
            if (expected or (path / name).exists()) and _checksum(path / name) != expected:
                raise CaemError(f"{path / name} is damaged: its checksum is not the recorded one. {_REMEDY}")
        model = SavedModel(
            config=loading.from_stored(stored["config"]),
            sizes=Sizes(**{name: int(size) for name, size in stored["sizes"].items()}),
            weights=tensors.load(path / "weights.safetensors"),
            words=json.loads((path / "words.json").read_bytes()),
            word_vectors=tensors.load(path / "words.safetensors")["vectors"],
            features={**stored["features"], "name": stored["features"]["name"]},
            scores={**stored["scores"]},
            origin={**stored["origin"]},
            text_encoder=stored["text_encoder"] and {"revision": None, **stored["text_encoder"]},
            spare_weights=tensors.load(spare) if spare.exists() else {},
        )
        if model.word_vectors.shape != (len(model.words), model.sizes.word_width):
            raise ValueError("its words and their vectors disagree")
        _require_sound_weights(model, path, has_checksums=stored["format_version"] > 1)
        return model if stored["format_version"] > 1 else _from_format_1(model, path)
    except (KeyError, TypeError, ValueError, AttributeError, FileNotFoundError) as error:
        raise CaemError(f"The model in {path} is damaged or incomplete ({error}). {_REMEDY}") from error


def _require_sound_weights(model: SavedModel, path: files.Path, has_checksums: bool) -> None:
    for name, array in (model.weights | {"the word vectors": model.word_vectors}).items():
        # Format 1 has no checksums. None of its networks has a kernel or a scale with many exact zeros.
        is_wiped = not has_checksums and name.endswith(("kernel", "scale")) and np.mean(array == 0) > 0.25
        if is_wiped or not np.isfinite(array).all():
            fault = "zeros where weights should be" if is_wiped else "values that are not finite"
            raise CaemError(f"The model in {path} is damaged: there are {fault} in {name}. {_REMEDY}")


def _from_format_1(model: SavedModel, path: files.Path) -> SavedModel:
    """It does not record its videos, but the run around it does."""
    if path.name not in ("model", "assets") or not RUN.wrote(path.parent):
        return model
    videos = {
        file.stem: sorted({json.loads(line)["vid"] for line in file.read_bytes().splitlines()})
        for file in sorted(path.parent.glob("truth/*.jsonl"))
    }
    return dataclasses.replace(model, origin=model.origin | {"videos": videos}) if "train" in videos else model


def _locate(folder: files.Path) -> files.Path:
    for candidate in (folder, folder / "model"):
        if candidate.is_dir() and (candidate / DESCRIPTION).exists():
            return candidate
    if folder.is_dir() and RUN.wrote(folder) and (folder / "metrics.json").exists():
        raise CaemError(f"The run in {folder} has lost its model. Run its train command again, which rebuilds it.")
    if folder.is_dir() and RUN.wrote(folder):
        raise CaemError(
            f"The run in {folder} has not finished. Run its train command again, "
            f"or export a step of {folder / 'checkpoints'} with `caem export --step=N --model=... --output=...`."
        )
    if folder.is_dir() and (seeds := sorted(folder.glob("seed_*"))):
        raise CaemError(f"{folder} holds a run for each seed. Give one of them, such as {seeds[0]}.")
    raise CaemError(f"There is no model in {folder}. Give a run folder or an exported model folder.")
