"""A model folder: all that answering queries needs, with no pickle and no training data."""

import contextlib
import dataclasses
import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import Float

from caem_jax import files, tensors
from caem_jax.backbones.build import Params, build_model, param_shapes
from caem_jax.backbones.counterfactual import Counterfactual
from caem_jax.batch import Footage, Sizes
from caem_jax.config.settings import Settings
from caem_jax.data.text import restore_text
from caem_jax.data.vocabulary import QueryVectors
from caem_jax.errors import CaemError, some_of
from caem_jax.keys import class_name
from caem_jax.readers.annotations import Query
from caem_jax.storage import source_code
from caem_jax.storage.hub import fetch_model
from caem_jax.storage.outputs import CARD, CARD_FILE, MODEL, MODEL_FILES, RUN

FORMAT_VERSION = 2  # 2 added checksums, and the videos of each split
_REMEDY = "Copy or export it again. For a run, its train command rebuilds it."
DESCRIPTION = "model.json"


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """The content of a model folder."""

    settings: Settings
    sizes: Sizes
    weights: dict[str, np.ndarray]  # by path, such as "head/boundary/kernel"
    words: list[str]
    word_vectors: Float[np.ndarray, "vocabulary embedding"]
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

    def notes_on_code(self) -> list[str]:
        change = source_code.describe_change(self.origin.get("code", [source_code.UNRECORDED])[-1], self.settings)
        return [f"The model {self.settings.name} {change} It may not answer as it did."] if change else []

    def warn_of_other_code(self) -> None:
        for note in self.notes_on_code():
            warnings.warn(note, stacklevel=3)

    def text(self, queries: Sequence[Query] = ()) -> QueryVectors:
        """`queries` are those of a split that will be scored."""
        return restore_text(self.settings.text, self.words, self.word_vectors, self.text_encoder, queries)

    def require_width(self, width: int, source: str) -> None:
        if width != self.sizes.feature_width:
            raise CaemError(
                f"{source}: {width} wide, but the model needs {self.sizes.feature_width}. "
                f"Give rows of the kind that it was trained on ({self.features['name']})."
            )

    def changed(self, overrides: Mapping[str, Any]) -> "SavedModel":
        """Applies the overrides that need no retraining, and refuses the others. They may supply a user's classes."""
        settings = self.settings.changed(overrides).checked()
        changes = [change for change in self.settings.differences(settings) if change.key.name in overrides]
        for key, old, _ in changes:
            if not key.at_inference or (key.name.startswith("data.text_") and not self._reads_text_alike(settings)):
                raise CaemError(
                    f"{key.name} is fixed by training ({old!r}). Data paths, caf.weight and eval.nms can be changed."
                )
        if settings.ranking.weight != self.settings.ranking.weight and settings.model.branches == 1:
            warnings.warn("This model has one branch, so caf.weight changes nothing.", stacklevel=2)
        # Stored scores hold only for the config that earned them.
        return dataclasses.replace(self, settings=settings, scores={} if changes else self.scores)

    def _reads_text_alike(self, settings: Settings) -> bool:
        """A pretrained encoder is known by its revision and not by its place, and stored features stand in for it."""
        old = self.settings.text
        new = settings.text
        if old.encoder.is_own or new.encoder.is_own:
            return class_name(old.encoder.name) == class_name(new.encoder.name)
        return self.text_encoder is not None and old.reads_sentences == new.reads_sentences


def save_model(model: SavedModel, folder: files.PathLike, overwrite: bool = False) -> None:
    """Other files in the folder stay. `overwrite` lets it replace files of these names that are not a model of ours."""
    target = files.resolved(folder)
    present = {entry.name for entry in target.iterdir()} if target.is_dir() else set()
    is_alone = present <= {*MODEL_FILES, *[CARD_FILE] * CARD.wrote(target / CARD_FILE)}
    if (target.exists() and not target.is_dir()) or (present and not overwrite and not MODEL.wrote(target)):
        raise CaemError(f"{target} holds something other than a model. Choose a new or empty folder.")
    arrays = {"weights.safetensors": model.weights, "words.safetensors": {"vectors": model.word_vectors}}
    if model.spare_weights:
        arrays["spare.safetensors"] = model.spare_weights
    with contextlib.ExitStack() as stack:
        partial = stack.enter_context(files.atomic_folder(target)) if is_alone else target
        # No file replaces an older model's until all are written.
        names = (DESCRIPTION, "words.json", *arrays)
        paths = {name: stack.enter_context(files.atomic_file(partial / name)) for name in names}
        for name, content in arrays.items():
            tensors.save(paths[name], content)
        files.write_text(paths["words.json"], json.dumps(model.words))
        checksums = {name: _checksum(paths[name]) for name in MODEL_FILES[1:] if name in paths}
        files.write_json(paths[DESCRIPTION], describe(model) | {"checksums": checksums})
    if not model.spare_weights:
        (target / "spare.safetensors").unlink(missing_ok=True)


def _checksum(path: files.Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]


def describe(model: SavedModel) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "config": model.settings.to_json(),
        "sizes": dataclasses.asdict(model.sizes) | {"footage": model.sizes.footage._asdict()},
        "features": model.features,
        "text_encoder": model.text_encoder,
        "scores": model.scores,
        "origin": model.origin,
    }


def read_saved_model(folder: files.PathLike) -> SavedModel:
    """Opens a model folder, also on the hub, or the chosen model of a run folder."""
    if not files.is_on_the_hub(folder):
        return _load(_locate(files.absolute(folder)), _REMEDY)
    path = fetch_model(folder, FORMAT_VERSION)
    return _load(path, f"Delete {path.parent.parent} to fetch it anew. If that does not help, tell its owner.")


def _load(path: files.Path, remedy: str) -> SavedModel:
    stored = files.read_versioned_json(path / DESCRIPTION, FORMAT_VERSION)
    spare = path / "spare.safetensors"
    try:
        for name in MODEL_FILES[1:] if stored["format_version"] > 1 else ():
            expected = stored["checksums"].get(name)
            if (expected or (path / name).exists()) and _checksum(path / name) != expected:
                raise CaemError(f"{path / name} is damaged: its checksum is not the recorded one. {remedy}")
        model = SavedModel(
            settings=Settings.from_stored(stored["config"]),
            sizes=_sizes(**stored["sizes"]),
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
        _require_sound_weights(model, path, remedy, has_checksums=stored["format_version"] > 1)
        return model if stored["format_version"] > 1 else _from_format_1(model, path)
    except (KeyError, TypeError, ValueError, AttributeError, FileNotFoundError) as error:
        raise CaemError(f"The model in {path} is damaged or incomplete ({error}). {remedy}") from error


def _sizes(footage: Mapping[str, Any] | None = None, **counts: Any) -> Sizes:
    measured = Footage(**{name: float(value) for name, value in (footage or {}).items()})
    return Sizes(**{name: int(count) for name, count in counts.items()}, footage=measured)


def _require_sound_weights(model: SavedModel, path: files.Path, remedy: str, has_checksums: bool) -> None:
    for name, array in (model.weights | {"the word vectors": model.word_vectors}).items():
        # Format 1 has no checksums. None of its networks has a kernel or a scale with many exact zeros.
        is_wiped = not has_checksums and name.endswith(("kernel", "scale")) and np.mean(array == 0) > 0.25
        if is_wiped or not np.isfinite(array).all():
            fault = "zeros where weights should be" if is_wiped else "values that are not finite"
            raise CaemError(f"The model in {path} is damaged: there are {fault} in {name}. {remedy}")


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


def flat_weights(params: Params) -> dict[str, np.ndarray]:
    return traverse_util.flatten_dict(jax.device_get(params), sep="/")


def restore_model(saved: SavedModel) -> tuple[Counterfactual, Params]:
    saved.warn_of_other_code()
    model = build_model(saved.settings.model, saved.sizes)
    expected = {
        name: leaf.shape for name, leaf in traverse_util.flatten_dict(param_shapes(model, saved.sizes), sep="/").items()
    }
    actual = {name: array.shape for name, array in saved.weights.items()}
    if wrong := sorted(name for name in expected | actual if expected.get(name) != actual.get(name)):
        details = (f"{name} (expected {expected.get(name)}, found {actual.get(name)})" for name in wrong)
        raise CaemError(f"The weights do not fit the model's config: {some_of(details, 3)}. Export the model again.")
    return model, traverse_util.unflatten_dict(saved.weights, sep="/")
