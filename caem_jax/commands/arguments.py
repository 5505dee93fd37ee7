"""A command's absl flags, with `--config.KEY=VALUE` overrides beside them."""

import dataclasses
import difflib
import functools
import json
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from absl import flags as absl

import caem_jax
from caem_jax.errors import CaemError
from caem_jax.keys import Key, in_order, spelt


class Flag(NamedTuple):
    name: str
    help: str
    default: Any
    define: Callable[..., object]  # one of absl's DEFINE functions
    is_required: bool = False
    choices: tuple[str, ...] = ()


def text(name: str, help: str, default: str | None = None, required: bool = False) -> Flag:
    return Flag(name, help, default, absl.DEFINE_string, required)


def texts(name: str, help: str, required: bool = False) -> Flag:
    return Flag(name, help, None, absl.DEFINE_multi_string, required)


def integer(name: str, help: str, default: int | None = None, least: int = 1) -> Flag:
    return Flag(name, help, default, functools.partial(absl.DEFINE_integer, lower_bound=least))


def positive(name: str, help: str, default: float | None = None) -> Flag:
    def define(name: str, default: float | None, help: str, flag_values: absl.FlagValues) -> None:
        absl.DEFINE_float(name, default, help, flag_values=flag_values)
        absl.register_validator(
            name, lambda x: x is None or 0 < x < 1e9, "it must be above 0 and below 1e9", flag_values
        )

    return Flag(name, help, default, define)


def switch(name: str, help: str, default: bool | None = False) -> Flag:
    return Flag(name, help, default, absl.DEFINE_bool)


def choice(name: str, help: str, choices: Iterable[str], default: str | None = None) -> Flag:
    def define(name: str, default: str | None, help: str, flag_values: absl.FlagValues) -> None:
        absl.DEFINE_enum(name, default, list(choices), help, flag_values=flag_values)

    return Flag(name, help, default, define, choices=tuple(choices))


CONFIG = text("config", "FILE.py or a name such as anet_cd, with variants as in anet_cd:small,vslnet.", required=True)
ENCODING = text("encoding", "The encoding of text files that are not UTF, where the guess is wrong.", "")
OVERWRITE = switch("overwrite", "Replace files that this command did not itself write. An input is never replaced.")
JSON = switch("json", "Print one JSON value, and nothing else, on standard output.")
VERBOSE = switch("verbose", "Show the libraries' own messages too.")
CLUSTER = (
    switch("distributed", "Join the other processes of this Slurm job or TPU pod."),
    text("coordinator", "HOST:PORT of process 0, to join a cluster by hand."),
    integer("num_processes", "With --coordinator: how many processes there are."),
    integer("process_id", "With --coordinator: which of them this is, from 0.", least=0),
)
_OF_THE_PROCESS = {flag.name for flag in (JSON, VERBOSE, *CLUSTER)}


@dataclasses.dataclass(frozen=True)
class Arguments:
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
    name: str
    run: Callable[[Arguments], None]
    flags: Sequence[Flag]
    positional: str  # how the usage line shows the arguments, if it takes any
    takes_keys: bool

    @property
    def summary(self) -> str:
        return self.run.__doc__ or ""

    def _defined(self) -> absl.FlagValues:
        values = absl.FlagValues()
        for flag in (*self.flags, VERBOSE):
            flag.define(flag.name, flag.default, flag.help + " Required." * flag.is_required, flag_values=values)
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
    *flags: Flag, positional: str = "", takes_keys: bool = False
) -> Callable[[Callable[[Arguments], None]], Command]:
    """Makes a command of a function, whose docstring is its summary. With `CONFIG` it takes config keys."""
    return lambda run: Command(run.__name__.rstrip("_"), run, flags, positional, takes_keys or CONFIG in flags)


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
