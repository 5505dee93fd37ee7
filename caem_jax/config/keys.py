"""How a part declares a config key: once, as a field of its dataclass. Everything else about the key follows."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self, TypeVar

from ml_collections import ConfigDict

from caem_jax.config.flat import flatten
from caem_jax.errors import CaemError, quoted

OPTIONS = "options"
Value = bool | int | float | str
Part = TypeVar("Part")

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_LARGEST_INTEGER = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Key:
    """A stored config that lacks a key gets its default, which must keep the old behaviour, or else `formerly`."""

    name: str
    default: Value
    help: str = ""
    _: dataclasses.KW_ONLY
    choices: tuple[str, ...] = ()
    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None
    on_resume: Literal["same", "same content", "any"] = "same"
    at_inference: bool = False  # whether a trained model may be given another value
    is_path: bool = False
    formerly: Value | None = None  # Runs from before the key have this value, and keep it when they resume.
    base: type | None = None  # The value may be the import path of a subclass, or with `many` several.
    many: bool = False
    built_in: Mapping[str, Any] | None = None  # the other values that such a key takes, unless it takes any

    def converted(self, value: Any) -> Value:
        kind = type(self.default)
        try:
            return _BOOLEANS[str(value).lower()] if kind is bool else kind(str(value))
        except (KeyError, ValueError):
            wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
            raise CaemError(f"The config key {self.name} must be {wanted}, not {quoted(value)}.") from None

    def allowed(self) -> str:
        """The values that it takes, in words. Nothing, if it takes any of its type."""
        if names := self.choices or self.built_in:
            return f"one of {', '.join(names)}" + (", or an import path" if self.base else "")
        if self.least is not None and self.most is not None:
            return f"from {self.least} to {self.most}"
        bounds = {"{} or more": self.least, "above {}": self.above, "at most {}": self.most, "below {}": self.below}
        return " and ".join(words.format(bound) for words, bound in bounds.items() if bound is not None)

    def unmet_rule(self, value: Value) -> str | None:
        if isinstance(value, bool | str):
            names = self.choices or self.built_in
            is_met = not names or value in names or (self.base is not None and ":" in str(value))
            return None if is_met else self.allowed()
        if isinstance(value, int) and abs(value) > _LARGEST_INTEGER:
            return f"from {-_LARGEST_INTEGER if self.least is None else self.least} to {_LARGEST_INTEGER}"
        if not math.isfinite(value):
            return "a finite number"
        too_low = (self.least is not None and value < self.least) or (self.above is not None and value <= self.above)
        too_high = (self.most is not None and value > self.most) or (self.below is not None and value >= self.below)
        return self.allowed() if too_low or too_high else None


def key(name: str, default: Value, help: str, **rules: Any) -> Any:
    """Declares the config key `name` as a dataclass field. `rules` are further fields of `Key`."""
    return dataclasses.field(default=default, metadata={"name": name, "key": Key(name, default, help, **rules)})


def same_as(name: str, default: Any = dataclasses.MISSING) -> Any:
    """A dataclass field that takes its value from a key that another part declares.

    Args:
        name: The key, such as "model.heads".
        default: The field's value when the class is made by hand and not from a config.
    """
    return dataclasses.field(default=default, metadata={"name": name})


def option(default: Value, help: str = "", **rules: Any) -> Any:
    """A field of your own part with help and limits. A field with a plain default is an option too.

    Either becomes the config key `options.CLASS.FIELD`.

    Args:
        default: A bool, an int, a float or a string. It fixes the option's type.
        help: What `--help` says about it.
        **rules: Any of `choices`, `least`, `above`, `most` and `below`.
    """
    return dataclasses.field(default=default, metadata={"key": Key("", default, help, **rules)})


def _fields(kind: type) -> tuple[dataclasses.Field, ...]:
    return tuple(field for field in dataclasses.fields(kind) if field.init) if dataclasses.is_dataclass(kind) else ()


def declared_by(kind: type) -> Iterator[Key]:
    return (field.metadata["key"] for field in _fields(kind) if {"name", "key"} <= set(field.metadata))


def read_by(kind: type) -> set[str]:
    return {field.metadata["name"] for field in _fields(kind) if "name" in field.metadata}


def options_of(kind: type) -> dict[str, Key]:
    """The keys of the fields that a user's class adds or redefines, and of the options that it inherits."""
    classes = [base for base in kind.__mro__ if not base.__module__.startswith("caem_jax.")]
    own = {name for base in classes for name in vars(base).get("__annotations__", ())}
    found = {}
    for field in _fields(kind):
        is_option = field.name in own or "key" in field.metadata
        if is_option and "name" not in field.metadata and isinstance(field.default, Value):
            default = float(field.default) if field.type in (float, "float") else field.default
            name = f"{OPTIONS}.{kind.__name__}.{field.name}"
            found[name] = dataclasses.replace(field.metadata.get("key", Key("", default)), name=name, default=default)
    return found


def fill(kind: type[Part], config: ConfigDict, **given: Any) -> Part:
    """An instance whose fields are the config's values. `given` serves the fields that are neither keys nor options."""
    options, values = options_of(kind), {}
    flat = flatten(config.to_dict()) if options else {}
    for field in _fields(kind):
        if (name := f"{OPTIONS}.{kind.__name__}.{field.name}") in options and name in flat:
            values[field.name] = flat[name]
        elif field.name in given:
            values[field.name] = given[field.name]
        elif "name" in field.metadata:
            values[field.name] = config[field.metadata["name"]]
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise CaemError(f"The field {field.name} of {kind.__name__} has no value. Give it a default.")
    return kind(**values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The typed values of the keys that one part of the package owns."""

    @classmethod
    def of(cls, config: "ConfigDict | Self") -> Self:
        return config if isinstance(config, cls) else fill(cls, config)

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        """Refuses values that are each in range, and do not go together."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    name: str = key("name", "custom", "The run's label in tables and reports.", on_resume="any")
    seed: int = key("seed", 0, "The weights, dropout, the data's order, TCA and masking follow from it.", least=0)
