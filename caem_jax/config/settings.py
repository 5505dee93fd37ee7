"""The typed settings, which are all that the package sees of a config, and how values by key become them."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from flax import traverse_util

from caem_jax import files, metrics
from caem_jax.backbones.build import BACKBONES, ModelSettings
from caem_jax.backbones.evidence import LengthPrior
from caem_jax.config import parts
from caem_jax.data.batches import BatchSettings
from caem_jax.data.sources import DataSettings, downloads_folder
from caem_jax.data.text import TextSettings
from caem_jax.errors import CaemError, quoted, some_of
from caem_jax.keys import OPTIONS, Key, Part, class_name, declared_by, fields_of, key, keyed_fields, options_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainSettings:
    epochs: int = key("train.epochs", 50, "Passes over the training queries.", least=1, may_grow=True)
    max_steps: int = key(
        "train.max_steps",
        0,
        "Ends the run at this step, with the same schedule. 0 is no limit.",
        least=0,
        may_grow=True,
    )
    learning_rate: float = key("train.learning_rate", 4e-4, "AdamW's highest learning rate.", above=0)
    schedule: str = key(
        "train.schedule", "constant", "How the rate falls after the warm-up.", choices=("constant", "cosine", "linear")
    )
    warmup_epochs: float = key("train.warmup_epochs", 0.0, "Epochs over which the rate rises.", least=0)
    weight_decay: float = key("train.weight_decay", 0.0, "AdamW's weight decay.", least=0)
    clip_norm: float = key("train.clip_norm", 0.0, "The gradient's largest norm. 0 does not clip.", least=0)
    average_epochs: float = key(
        "train.average_epochs", 0.0, "Evaluate a moving average of the weights over about this many epochs.", least=0
    )
    shard_weights: bool = key(
        "train.shard_weights", False, "Split the weights and the optimiser's state over the devices.", on_resume="any"
    )

    select: str = key(
        "train.select", "mIoU", "The val score that chooses the checkpoint.", choices=("mIoU", "mAP", "balanced_recall")
    )
    keep_initial: bool = key(
        "train.keep_initial", False, "Validate before the first step too, and keep those weights if none do better."
    )
    log_every: int = key(
        "train.log_every",
        10,
        "Steps between log rows. The host reads the losses only then, and before a save.",
        least=1,
        on_resume="any",
    )
    checkpoint_seconds: float = key(
        "train.checkpoint_seconds", 60.0, "The least time between two saves after an epoch.", least=0, on_resume="any"
    )
    checkpoint_every: int = key(
        "train.checkpoint_every", 0, "Steps between checkpoints, beyond those after an epoch.", least=0, on_resume="any"
    )
    keep_checkpoints: int = key(
        "train.keep_checkpoints",
        3,
        "How many checkpoints stay. 0 keeps all, and saves every epoch.",
        least=0,
        on_resume="any",
    )

    init_from: str = key("train.init_from", "", "A run or model folder whose weights start this run.", is_path=True)
    init_except: str = key(
        "train.init_except", "", "Weights that start afresh all the same, by name, joined by commas."
    )
    freeze: str = key("train.freeze", "", "Weights that training leaves as they are, by name, joined by commas.")

    def last_step(self, steps_per_epoch: int) -> int:
        total = self.epochs * steps_per_epoch
        return min(total, self.max_steps or total)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RankingSettings:
    weight: float = key("caf.weight", 0.6, "λ, the counterfactual branch's weight.", least=0, at_inference=True)
    offsets: str = key(
        "caf.offsets",
        "average",
        "Whether both branches' offsets move a span, or the factual one's alone.",
        choices=("average", "factual"),
        at_inference=True,
    )
    nms: float = key(
        "eval.nms", 0.51, "A span is dropped above this IoU with a better one.", least=0, most=1, at_inference=True
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoringSettings:
    ious: str = key("eval.ious", "0.3,0.5,0.7", "The thresholds of R@k, joined by commas.", at_inference=True)
    ranks: str = key("eval.ranks", "1,5", "The ranks k of R@k, joined by commas.", at_inference=True)
    inclusive: bool = key("eval.inclusive", False, "An IoU equal to the threshold is a hit.", at_inference=True)
    reject_below: float = key(
        "eval.reject_below", 0.5, "The presence below which a query counts as rejected.", at_inference=True
    )

    @property
    def rules(self) -> metrics.Rules:
        return metrics.USUAL.changed(**vars(self))


class Difference(NamedTuple):
    """A key whose value differs between two settings."""

    key: Key
    old: Any  # None for an option of a class that only the other settings have
    new: Any


class Layer(NamedTuple):
    """The values that one source gives. A later layer replaces an earlier one's."""

    source: str
    values: Mapping[str, Any]
    is_chosen: bool = False  # whether the user asked for these very values
    formerly: Mapping[str, Any] | None = None  # what 0.3 took in their place, and the runs that it began still have


def merged(layers: Iterable[Layer]) -> dict[str, Any]:
    return {name: value for layer in layers for name, value in layer.values.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Every key's checked value. A field without a key is a section, which its own package takes."""

    name: str = key("name", "custom", "The run's label in tables and reports.", on_resume="any")
    seed: int = key("seed", 0, "The weights, dropout, the data's order, TCA and masking follow from it.", least=0)
    data: DataSettings
    text: TextSettings
    batches: BatchSettings
    model: ModelSettings
    length_prior: LengthPrior
    ranking: RankingSettings
    scoring: ScoringSettings
    train: TrainSettings
    _values: Mapping[str, Any] = dataclasses.field(repr=False)
    layers: tuple[Layer, ...] = dataclasses.field(default=(), repr=False, compare=False)  # where the values came from

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Settings":
        """For which no code is imported. Keys that were added since take the values that keep the old behaviour."""
        values = flatten(stored)
        before = {name: key.default if key.formerly is None else key.formerly for name, key in declared_keys().items()}
        return _read(_converted(before | values, values))

    @classmethod
    def defaults(cls) -> "Settings":
        return _read({name: key.default for name, key in declared_keys().items()})

    def changed(self, overrides: Mapping[str, Any]) -> "Settings":
        """With the user's values by key. Text is converted to each key's type, and a class that is named is loaded."""
        keys = declared_keys()
        takes_a_part = [name for name in overrides if name in keys and keys[name].base]
        paths = {name: parts.load(keys[name], overrides[name]) for name in takes_a_part}
        return _read(_converted({**self._values, **paths}, {**overrides, **paths}), self.layers)

    def under(self, *layers: Layer) -> "Settings":
        """As `changed`, and it remembers each value's source."""
        settings = self
        for layer in layers:
            settings = settings.changed(layer.values)
            converted = layer._replace(values={name: settings._values[name] for name in layer.values})
            settings = dataclasses.replace(settings, layers=(*settings.layers, converted))
        return settings

    def chosen_keys(self) -> set[str]:
        return set(merged(layer for layer in self.layers if layer.is_chosen))

    def unused_keys(self) -> set[str]:
        """Those of other backbones."""
        of_backbones = {key.name for kind in BACKBONES.values() for key in declared_by(kind)}
        return of_backbones.difference(keyed_fields(self.model.backbone.kind).values())

    def checked(self) -> "Settings":
        """Refuses values that are each in range, and do not go together."""
        self.data.check()
        _ = self.scoring.rules
        if self.model.backbone.kind:
            self.model.backbone.make().check()
        return self

    def with_absolute_paths(self) -> "Settings":
        """The same from any working directory."""
        paths = {}
        for name, declared in declared_keys().items():
            if declared.is_path:
                paths[name] = ",".join(map(str, files.path_list(self._values[name])))
        encoder = self.text.encoder.name
        if encoder and files.absolute(encoder).is_dir():
            paths["data.text_encoder"] = str(files.absolute(encoder))
        return self.changed(paths)

    def to_json(self) -> dict[str, Any]:
        """The nested form in which a config is stored."""
        return traverse_util.unflatten_dict(dict(sorted(self._values.items())), sep=".")

    def listing(self) -> list[tuple[Key, Any]]:
        """Each key with its value, for help and for labels."""
        return [(key, self._values[name]) for name, key in _keys_of(self._values).items()]

    def differences(self, new: "Settings") -> list[Difference]:
        """A class is the same wherever its file lies."""

        def meaning(key: Key, settings: Settings) -> Any:
            value = settings._values.get(key.name, key.default)
            return [class_name(path) for path in parts.paths_in(key, value)] or value

        return [
            Difference(key, self._values.get(name), new._values.get(name))
            for name, key in (_keys_of(self._values) | _keys_of(new._values)).items()
            if meaning(key, self) != meaning(key, new)
        ]

    def own_classes(self) -> list[type]:
        """The user's classes, as far as they are loaded."""
        return [kind for path in _import_paths(self._values) if (kind := parts.loaded(path))]

    def input_paths(self) -> list[files.Path]:
        """All that a command with these settings may read, none of which may become an output."""
        named = [value for key, value in self.listing() if key.is_path]
        named += [self.text.encoder.name, *(path.rpartition(":")[0] for path in _import_paths(self._values))]
        paths = [path for value in named for path in files.path_list(value) if files.is_remote(path) or path.exists()]
        return [*paths, downloads_folder(), files.cache_dir()]


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    return traverse_util.flatten_dict(dict(tree), sep=".")


def _sections(kind: type) -> dict[str, type]:
    return {field.name: field.type for field in fields_of(kind) if not field.metadata and inspect.isclass(field.type)}


def _declared_within(kind: type) -> Iterator[Key]:
    for section in _sections(kind).values():
        yield from _declared_within(section)
    for declared in declared_by(kind):
        yield declared
        for part in (declared.built_in or {}).values():
            yield from declared_by(part)


@functools.cache
def declared_keys() -> dict[str, Key]:
    found: dict[str, Key] = {}
    for declared in _declared_within(Settings):
        if found.setdefault(declared.name, declared) is not declared:
            raise TypeError(f"The config key {declared.name} is declared twice. Use same_as() in one of the places.")
    return found


def _import_paths(values: Mapping[str, Any]) -> list[str]:
    return [path for name, key in declared_keys().items() for path in parts.paths_in(key, values[name])]


def _keys_of(values: Mapping[str, Any]) -> dict[str, Key]:
    """The declared keys, and the options of the user's classes. Those of one that is not loaded are as stored."""
    keys = dict(declared_keys())
    for path in _import_paths(values):
        if kind := parts.loaded(path):
            keys |= options_of(kind)
        else:
            prefix = f"{OPTIONS}.{class_name(path)}."
            keys |= {name: Key(name, value) for name, value in values.items() if name.startswith(prefix)}
    return keys


def _converted(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Every key that goes with the parts in `values`, and no other, each with a value that it allows."""
    keys = _keys_of(values)
    converted = {name: values.get(name, key.default) for name, key in keys.items()}
    for name, value in overrides.items():
        if name not in keys:
            raise CaemError(f"There is no config key {name!r}. {_remedy(name, keys)}")
        converted[name] = keys[name].converted(value)
    for name, value in converted.items():
        if rule := keys[name].unmet_rule(value):
            takers = [other.name for other in keys.values() if value in other.choices]
            hint = f" That is a value of {takers[0]}." if takers else ""
            raise CaemError(f"The config key {name} must be {rule}, not {quoted(value)}.{hint}")
    return converted


def _remedy(name: str, keys: Mapping[str, Key]) -> str:
    options = [other for other in keys if other.startswith(f"{OPTIONS}.")]
    if name.startswith(f"{OPTIONS}."):
        return f"The options of this config's own classes are: {some_of(options, 20) or 'none'}."
    close = [other for other in options if other.split(".")[-1] == name.split(".")[-1]]
    close = close or difflib.get_close_matches(name, keys, n=1)
    return f"Did you mean {close[0]}?" if close else "See docs/reference.md."


def _read(values: Mapping[str, Any], layers: tuple[Layer, ...] = ()) -> Settings:
    return Settings(**_fields(Settings, values), _values=values, layers=layers)


def _fields(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a section: its own sections, and its keys' values, where each that names a part is a `Part`."""
    found = {name: section(**_fields(section, values)) for name, section in _sections(kind).items()}
    for field, name in keyed_fields(kind).items():
        declared = declared_keys()[name]
        if declared.many:
            found[field] = tuple(_part(declared, path, values) for path in parts.paths_in(declared, values[name]))
        else:
            found[field] = _part(declared, values[name], values) if declared.base else values[name]
    return found


def _part(declared: Key, name: str, values: Mapping[str, Any]) -> Part:
    kind = (declared.built_in or {}).get(name) or parts.loaded(name)
    if kind is None:
        return Part(declared.name, name)
    own = {}
    if not inspect.isclass(kind):  # A built-in benchmark is an instance.
        own = dict(vars(kind))
        kind = type(kind)
    for field, source in keyed_fields(kind).items():
        if source not in values:
            raise CaemError(f"The field {field} of {kind.__name__} is the same as {source}, which is no config key.")
        own[field] = values[source]
    options = {option.rpartition(".")[2]: values[option] for option in options_of(kind)}
    return Part(declared.name, name, kind, own, options)
