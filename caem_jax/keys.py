"""How a part declares a config key: once, as a field of its dataclass. Everything else about the key follows."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Literal, TypeVar

from caem_jax.errors import CaemError, argument, quoted

OPTIONS = "options"
Value = bool | int | float | str
Made = TypeVar("Made")

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_LARGEST_INTEGER = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Key:
    """A config key. A stored config that lacks it gets `formerly` or the default, which keeps the old behaviour."""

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
    may_grow: bool = False  # whether a run may go on with another value, if its steps so far would be the same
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

    def meaning(self) -> str:
        return f"{self.help} It must be {self.allowed()}.".lstrip() if self.allowed() else self.help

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


def spelt(value: object) -> str:
    """As on the command line."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def in_order(listing: Iterable[tuple[Key, Any]]) -> list[tuple[Key, Any]]:
    """By section, with the user's options last."""
    return sorted(listing, key=lambda pair: (pair[0].name.startswith(OPTIONS), pair[0].name.rpartition(".")))


def key(name: str, default: Value, help: str, **rules: Any) -> Any:
    """Declares the config key `name` as a dataclass field. `rules` are further fields of `Key`."""
    return dataclasses.field(default=default, metadata={"name": name, "key": Key(name, default, help, **rules)})


def same_as(name: str, default: Any = dataclasses.MISSING) -> Any:
    """A dataclass field that takes its value from a key that another part declares.

    Args:
        name: The key, such as "model.heads".
        default: The field's value when the class is made by hand and not from a config.

    Example:
        heads: int = caem_jax.same_as("model.heads")
    """
    return dataclasses.field(default=default, metadata={"name": name})


def option(default: Value, help: str = "", **rules: Any) -> Any:
    """A field of your own part with help and limits. A field with a plain default is an option too.

    Either becomes the config key `options.CLASS.FIELD`.

    Args:
        default: A bool, an int, a float or a string. It fixes the option's type.
        help: What `--help` says about it.
        **rules: Any of `choices`, `least`, `above`, `most` and `below`.

    Example:
        width: int = caem_jax.option(3, "The width of the convolution.", least=1)
    """
    return dataclasses.field(default=default, metadata={"key": Key("", default, help, **rules)})


def fields_of(kind: Any) -> tuple[dataclasses.Field, ...]:
    return tuple(field for field in dataclasses.fields(kind) if field.init) if dataclasses.is_dataclass(kind) else ()


def declared_by(kind: Any) -> Iterator[Key]:
    return (field.metadata["key"] for field in fields_of(kind) if {"name", "key"} <= set(field.metadata))


def keyed_fields(kind: Any) -> dict[str, str]:
    """The name of the key that each field takes its value from."""
    return {field.name: field.metadata["name"] for field in fields_of(kind) if "name" in field.metadata}


def options_of(kind: type) -> dict[str, Key]:
    """The keys of the fields that a user's class adds or redefines, and of the options that it inherits."""
    classes = [base for base in kind.__mro__ if not base.__module__.startswith("caem_jax.")]
    own = {name for base in classes for name in vars(base).get("__annotations__", ())}
    found = {}
    for field in fields_of(kind):
        is_option = field.name in own or "key" in field.metadata
        if is_option and "name" not in field.metadata and isinstance(field.default, Value):
            default = float(field.default) if field.type in (float, "float") else field.default
            name = f"{OPTIONS}.{kind.__name__}.{field.name}"
            found[name] = dataclasses.replace(field.metadata.get("key", Key("", default)), name=name, default=default)
    return found


def is_import_path(value: str) -> bool:
    """Whether it has the form `module:Class` or `file.py:Class`."""
    return re.fullmatch(r".+:[^\W\d]\w*", value) is not None


def class_name(path: str) -> str:
    """What stays of an import path when its file moves. Any other value stays whole."""
    return path.rpartition(":")[2] if is_import_path(path) else path


@dataclasses.dataclass(frozen=True)
class Part(Generic[Made]):
    """What a key with a `base` names, with the config's values for its fields."""

    key: str
    name: str  # a built-in part's name, an import path, or a pretrained encoder
    kind: type[Made] | None = None  # None until the user names the class in this process
    values: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_own(self) -> bool:
        return is_import_path(self.name)

    def make(self, **given: Any) -> Made:
        """`given` serves the fields of those names, unless they are options."""
        if self.kind is None:
            name = class_name(self.name)
            raise CaemError(
                f"This needs the class {name}, which was at {self.name}. A stored config never imports code. "
                f"If you trust it, add {argument(self.key, f'FILE.py:{name}')}, "
                f'or in Python pass overrides={{"{self.key}": {name}}}.'
            )
        known = {**self.values, **given, **self.options}
        arguments = {}
        for field in fields_of(self.kind):
            if field.name in known:
                arguments[field.name] = known[field.name]
            elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
                raise CaemError(f"The field {field.name} of {self.kind.__name__} has no value. Give it a default.")
        return self.kind(**arguments)
