"""Starts a run from another model's weights, and freezes parts by name."""

import fnmatch
import logging
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from caem_jax.backbones.build import Params, build_model, param_shapes
from caem_jax.batch import Sizes
from caem_jax.config.settings import Settings, TrainSettings
from caem_jax.errors import CaemError, argument, some_of
from caem_jax.storage.model_folder import SavedModel, read_saved_model

logger = logging.getLogger(__name__)

_CHANGE_THE_INPUTS = ("data.center", "data.text_unit", "model.backbone", "model.heads", "model.positions")


def _modules(names: Iterable[str]) -> list[str]:
    return sorted({"/".join(name.split("/")[:2]) for name in names})


def _modules_of(names: Iterable[str]) -> str:
    return some_of(_modules(names), 40)


def named_weights(key_name: str, patterns: str, names: Iterable[str]) -> set[str]:
    """A pattern is any run of whole parts of a weight's path, such as `head` or `layers/qkv`, and may hold a `*`."""
    names = list(names)
    found = set()
    for pattern in filter(None, (part.strip(" /") for part in patterns.split(","))):
        matches = {name for name in names if fnmatch.fnmatchcase(f"/{name}/", f"*/{pattern}/*")}
        if not matches:
            raise CaemError(f"{key_name} names {pattern!r}, which no weight is. Choose among {_modules_of(names)}.")
        found |= matches
    return found


def frozen_mask(settings: TrainSettings, shapes: Params, fitted: Iterable[str]) -> Params:
    """The tree of the weights, with true for those that `train.freeze` names and those that are `fitted`."""
    names = traverse_util.flatten_dict(shapes, sep="/")
    frozen = named_weights("train.freeze", settings.freeze, names).union(fitted)
    if len(frozen) == len(names):
        raise CaemError("train.freeze names every weight, so nothing would learn. Leave some out.")
    return traverse_util.unflatten_dict({name: name in frozen for name in names}, sep="/")


class InitialWeights(NamedTuple):
    """The weights that a run takes from another model, and those that it does not."""

    taken: dict[str, np.ndarray]
    fresh: dict[str, str]  # with the reason
    unused: list[str]
    training_videos: list[str]  # of the model that they come from

    def record(self) -> dict[str, Any]:
        return self._asdict() | {"taken": sorted(self.taken)}

    def describe(self) -> str:
        lines = [f"Took {len(self.taken)} of {len(self.taken) + len(self.fresh)} weights: {_modules_of(self.taken)}."]
        for reason in dict.fromkeys(self.fresh.values()):
            names = [name for name, why in self.fresh.items() if why == reason]
            lines.append(f"Starting afresh, {reason}: {some_of(names, 10)}.")
        if self.unused:
            lines.append(f"This network has no use for {_modules_of(self.unused)}.")
        return "\n".join(lines)


def initial_weights(settings: Settings, sizes: Sizes) -> InitialWeights | None:
    """What `train.init_from` gives. A wrong name in any key of fine-tuning is refused here."""
    train = settings.train
    if train.init_except and not train.init_from:
        raise CaemError("train.init_except goes with train.init_from. Set that too, or remove it.")
    if not (train.init_from or train.freeze):
        return None
    model = build_model(settings.model, sizes)
    shapes = param_shapes(model, sizes)
    frozen_mask(train, shapes, model.backbone.fitted_weights)
    if not train.init_from:
        return None
    source = read_saved_model(train.init_from)
    source.warn_of_other_code()
    weights = _fitting_weights(settings, sizes, shapes, source)
    logger.info("Starting from %s. %s", train.init_from, weights.describe())
    return weights


def _fitting_weights(settings: Settings, sizes: Sizes, shapes: Params, source: SavedModel) -> InitialWeights:
    wanted = traverse_util.flatten_dict(shapes, sep="/")
    excepted = named_weights("train.init_except", settings.train.init_except, wanted)
    taken = {}
    fresh = {}
    misfits = {}
    for name, leaf in wanted.items():
        old = source.weights.get(name)
        if old is not None and name.startswith("encoders/"):
            old = old[np.arange(leaf.shape[0]) % len(old)]  # One branch starts both, and of two the factual one serves.
        if name in excepted or old is None:
            fresh[name] = "as train.init_except asks" if name in excepted else "since that model lacks them"
        elif old.shape == leaf.shape:
            taken[name] = old
        elif old.shape == (*leaf.shape[:-1], source.sizes.word_classes) and leaf.shape[-1] == sizes.word_classes:
            fresh[name] = "for the new vocabulary"
        else:
            misfits[name] = f"{name} is {list(old.shape)} there and {list(leaf.shape)} here"
    differing = _differing_keys(source.settings, settings)
    if misfits or 2 * len(taken) < len(source.weights.keys() - excepted):
        remedies = [f"Match it with {' '.join(differing.values())}."] if differing else []
        if misfits:
            remedies.append(f"To start those afresh, set train.init_except={','.join(_modules(misfits)[:8])}.")
        problem = (
            some_of(misfits.values(), 2) or f"only {len(taken)} of its {len(source.weights)} weights have a place here"
        )
        raise CaemError(" ".join([f"The model in {settings.train.init_from} does not fit: {problem}.", *remedies]))
    if changes := [override for name, override in differing.items() if name in _CHANGE_THE_INPUTS]:
        warnings.warn(
            f"The model in {settings.train.init_from} was trained with {' '.join(changes)}, unlike this run.",
            stacklevel=2,
        )
    return InitialWeights(
        taken, fresh, sorted(source.weights.keys() - wanted.keys()), sorted(source.training_videos() or ())
    )


def _differing_keys(theirs: Settings, ours: Settings) -> dict[str, str]:
    """The overrides that would give our network their settings, worded for a message."""
    overrides = {}
    for key, old, _ in theirs.differences(ours):
        shapes_the_network = key.name.startswith(("model.", "options.", *_CHANGE_THE_INPUTS)) and not key.at_inference
        if shapes_the_network and old is not None and key.name != "model.dropout":
            overrides[key.name] = argument(key.name, str(old))
    return overrides
