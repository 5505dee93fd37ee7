"""A command's absl flags, read from its function in the API, with `--config.KEY=VALUE` overrides beside them."""

import dataclasses
import difflib
import functools
import inspect
import json
import operator
import re
import shlex
import textwrap
from collections.abc import Callable, Collection, Iterator, Sequence
from types import NoneType
from typing import Any, NamedTuple, get_args

from absl import flags as absl

import caem_jax
from caem_jax.errors import CaemError
from caem_jax.keys import Key, in_order, spelt

REQUIRED = inspect.Parameter.empty
_ONLY_IN_PYTHON = ("overrides", "callbacks", "save_on_signal")


class Flag(NamedTuple):
    name: str
    help: str
    kind: type = str  # or bool, int, float, or list for text that may be repeated
    default: Any = None
    choices: Collection[str] = ()
    least: int = 1  # of a whole number. Any other number is above 0.

    @property
    def is_required(self) -> bool:
        return self.default is REQUIRED

    def define(self, values: absl.FlagValues) -> None:
        common = (self.name, None if self.is_required else self.default, self.help + " Required." * self.is_required)
        if self.choices:
            absl.DEFINE_enum(self.name, self.default, list(self.choices), self.help, flag_values=values)
        elif self.kind is int:
            absl.DEFINE_integer(*common, lower_bound=self.least, flag_values=values)
        elif self.kind is float:
            absl.DEFINE_float(*common, flag_values=values)
            absl.register_validator(
                self.name, lambda x: x is None or 0 < x < 1e9, "it must be above 0 and below 1e9", values
            )
        elif self.kind is bool:
            absl.DEFINE_bool(*common, flag_values=values)
        elif self.kind is list:
            absl.DEFINE_multi_string(*common, flag_values=values)
        else:
            absl.DEFINE_string(*common, flag_values=values)


class Change:
    """The fields in which a flag differs from what its argument implies."""

    def __init__(self, name: str, **fields: Any) -> None:
        self.name = name
        self.fields = fields


CONFIG = Flag("config", "FILE.py or a name such as anet_cd, with variants as in anet_cd:small,vslnet.", str, REQUIRED)
OVERWRITE = Flag(
    "overwrite", "Replace files that this command did not itself write. An input is never replaced.", bool, False
)
JSON = Flag("json", "Print one JSON value, and nothing else, on standard output.", bool, False)
VERBOSE = Flag("verbose", "Show the libraries' own messages too.", bool, False)
CLUSTER = (
    Flag("distributed", "Join the other processes of this Slurm job or TPU pod.", bool, False),
    Flag("coordinator", "HOST:PORT of process 0, to join a cluster by hand."),
    Flag("num_processes", "With --coordinator: how many processes there are.", int),
    Flag("process_id", "With --coordinator: which of them this is, from 0.", int, least=0),
)
_OF_THE_PROCESS = {flag.name for flag in (JSON, VERBOSE, *CLUSTER)}


def as_flag(name: str, value: object) -> str:
    """How the command line words `errors.argument`."""
    flag = f"config.{name}" if "." in name else {"in_": "in", "rows": "row"}.get(name, name)
    if value is None or isinstance(value, bool):
        return f"--no{flag}" if value is False else f"--{flag}"
    if isinstance(value, dict):
        value = [f"{key}={each}" for key, each in value.items()]
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return f"--{flag}={shlex.quote(text)}"


def _help_on_argument(function: str, name: str) -> str:
    """Its entry under "Args" in the docstring. "As for `other`." stands for its entry there."""
    docstring = inspect.getdoc(operator.attrgetter(function)(caem_jax))
    entry = "".join(re.findall(rf"(?m)^    {name}: (.*(?:\n {{8}}.*)*)", docstring or "")[:1])
    return re.sub(r"As for `([\w.]+)`\.", lambda other: _help_on_argument(other[1], name), " ".join(entry.split()))


def _flags_of(function: str) -> Iterator[Flag]:
    """A flag for each argument of a function of the API, with its type, default and help."""
    for name, parameter in inspect.signature(getattr(caem_jax, function)).parameters.items():
        if name == "library":  # **library
            yield from (flag for flag in _flags_of("VideoLibrary") if not flag.is_required)
            continue
        types = set(get_args(parameter.annotation) or [parameter.annotation]) - {NoneType}
        flag = Flag(name.rstrip("_"), _help_on_argument(function, name), default=parameter.default)
        if parameter.default == ():
            yield flag._replace(kind=list, default=None)
        elif types in ({bool}, {int}, {float}):
            yield flag._replace(kind=types.pop())
        else:
            yield flag


@dataclasses.dataclass(frozen=True)
class Arguments:
    """A parsed command line."""

    flags: absl.FlagValues
    overrides: dict[str, str]
    positional: list[str]

    def values(self, *but: str, **parsed: Any) -> dict[str, Any]:
        """The flags as keyword arguments of the API, less those of the process. `parsed` replaces their text."""
        return {name: self.flags[name].value for name in self.flags if name not in {*_OF_THE_PROCESS, *but}} | parsed

    def config(self) -> Any:
        return caem_jax.load_config(self.flags.config, self.overrides)

    def seeds(self) -> list[int]:
        seeds = self.flags.seeds.split(",")
        if not all(seed.strip().isdecimal() for seed in seeds):
            raise CaemError(f"--seeds must be whole numbers joined by commas, as in 0,1,2, not {self.flags.seeds!r}.")
        return [int(seed) for seed in seeds]

    def show(self, value: Any, as_text: Callable[[Any], str]) -> None:
        print(json.dumps(value, indent=2) if self.flags.json else as_text(value))


@dataclasses.dataclass(frozen=True)
class Command:
    """A command of `caem`, which parses its flags and gives its help."""

    name: str
    run: Callable[[Arguments], None]
    function: str  # its name in the API
    differences: Sequence[Flag | Change]
    without: Sequence[str]
    positional: str  # how the usage line shows the arguments, if it takes any
    takes_keys: bool

    @property
    def summary(self) -> str:
        return self.run.__doc__ or ""

    @functools.cached_property
    def flags(self) -> list[Flag]:
        """This imports the function, and with most of them JAX."""
        flags = {flag.name: flag for flag in _flags_of(self.function)}
        for each in self.differences:
            flags[each.name] = flags[each.name]._replace(**each.fields) if isinstance(each, Change) else each
        kept = {name: flag for name, flag in flags.items() if name not in (*self.without, *_ONLY_IN_PYTHON)}
        others = re.compile(f"`({'|'.join(kept)})`")
        return [flag._replace(help=others.sub(r"--\1", flag.help)) for flag in kept.values()]

    def _defined(self) -> absl.FlagValues:
        values = absl.FlagValues()
        for flag in (*self.flags, VERBOSE):
            flag.define(values)
        return values

    def parse(self, argv: Sequence[str]) -> Arguments:
        overrides, rest = _split_overrides(argv) if self.takes_keys else ({}, argv)
        see_help = f"See `caem {self.name} --help`."
        values = self._defined()
        try:
            _, *positional = values(["caem", *rest])
        except absl.UnrecognizedFlagError as error:
            close = difflib.get_close_matches(error.flagname, list(values), 1)
            remedy = f"Did you mean --{close[0]}? {see_help}" if close else see_help
            raise CaemError(f"Unknown command line flag {error.flagname!r}. {remedy}") from None
        except absl.Error as error:
            raise CaemError(f"{str(error).rstrip('.')}. {see_help}") from None
        if positional and not self.positional:
            raise CaemError(f"{self.name} does not take the argument {positional[0]!r}. {see_help}")
        if lacking := [f"--{flag.name}" for flag in self.flags if flag.is_required and not values[flag.name].value]:
            raise CaemError(f"{self.name} needs {' and '.join(lacking)}. {see_help}")
        return Arguments(values, overrides, positional)

    def help(self, argv: Sequence[str]) -> str:
        """With a --config among `argv`, the keys have that config's values, and its own classes' options."""
        lines = [f"Usage: caem {self.name} [flags] {self.positional}".rstrip(), self.summary, ""]
        lines.append(self._defined().get_help(include_special_flags=False).split(":\n", 1)[1])
        if not self.takes_keys:
            return "\n".join(lines)
        from caem_jax.config.loading import read_settings
        from caem_jax.config.settings import declared_keys

        overrides, rest = _split_overrides(argv)
        specs = [word.removeprefix("--config=") for word in rest if word.startswith("--config=")]
        if CONFIG in self.flags or specs:
            spec = specs[0] if specs else "custom"
            lines += ["", f"Config keys, with their values in {spec}:"]
            listing = read_settings(spec, overrides).listing()
        else:
            lines += ["", "Config keys that a trained model may be given:"]
            listing = [(key, "VALUE") for key in declared_keys().values() if key.at_inference or key.base]
        return "\n".join([*lines, *(_help_on(key, value) for key, value in in_order(listing))])


def command(
    function: str,
    *differences: Flag | Change,
    without: Sequence[str] = (),
    positional: str = "",
    takes_keys: bool = False,
) -> Callable[[Callable[[Arguments], None]], Command]:
    """Makes a command of a function, whose docstring is its summary. With `CONFIG` it takes config keys.

    Its flags are the arguments of the API's `function`, but those that it goes `without`. A `Flag` adds to them, or
    replaces the one of its name.
    """
    takes_keys |= CONFIG in differences
    return lambda run: Command(run.__name__.rstrip("_"), run, function, differences, without, positional, takes_keys)


def _help_on(key: Key, value: object) -> str:
    meaning = textwrap.wrap(key.meaning(), 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join([f"  --config.{key.name}={spelt(value)}", *meaning])


def _split_overrides(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    overrides = {}
    rest = []
    pending = list(argv)
    while pending:
        word = pending.pop(0)
        key, equals, value = word.partition("=")
        if key.startswith("--noconfig.") and not equals:
            overrides[key.removeprefix("--noconfig.")] = "false"
        elif key.startswith("--config."):
            if not equals:
                value = pending.pop(0) if pending and not pending[0].startswith("--") else "true"
            overrides[key.removeprefix("--config.")] = value
        else:
            rest.append(word)
    return overrides, rest
