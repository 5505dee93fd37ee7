"""Each command's own absl flags, with `--config.KEY=VALUE` overrides beside them."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from absl import flags

from caem_jax.errors import CaemError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from caem_jax.files import Path, PathLike
    from caem_jax.storage.outputs import Kind


@dataclasses.dataclass(frozen=True)
class Arguments:
    flags: flags.FlagValues
    overrides: dict[str, str]
    positional: list[str]

    def config(self) -> "ConfigDict":
        from caem_jax.config.loading import load_config

        return load_config(self.flags.config, self.overrides)

    def claim(self, output: "PathLike", kind: "Kind", inputs: Iterable["PathLike | None"] = ()) -> "Path":
        from caem_jax.storage.outputs import claim

        return claim(output, kind, filter(None, inputs), self.flags.overwrite)

    def show(self, value: Any, as_text: Callable[[Any], str]) -> None:
        print(json.dumps(value, indent=2) if self.flags.json else as_text(value))


class Parser:
    def __init__(self, command: str, summary: str) -> None:
        self._command, self._summary = command, summary
        self._flags = flags.FlagValues()
        self._required: list[str] = []
        self._takes_overrides, self._positional = False, ""
        self.switch("verbose", "Show the libraries' own messages too.")

    def _noted(self, name: str, help: str, required: bool) -> str:
        if not required:
            return help
        self._required.append(name)
        return f"{help} Required."

    def text(self, name: str, help: str, default: str | None = None, required: bool = False) -> None:
        flags.DEFINE_string(name, default, self._noted(name, help, required), flag_values=self._flags)

    def texts(self, name: str, help: str, required: bool = False) -> None:
        flags.DEFINE_multi_string(name, None, self._noted(name, help, required), flag_values=self._flags)

    def integer(self, name: str, help: str, default: int | None = None, least: int = 1) -> None:
        flags.DEFINE_integer(name, default, help, lower_bound=least, flag_values=self._flags)

    def positive(self, name: str, help: str, default: float | None = None) -> None:
        flags.DEFINE_float(name, default, help, flag_values=self._flags)
        flags.register_validator(name, lambda x: x is None or 0 < x < 1e9, "it must be above 0", self._flags)

    def switch(self, name: str, help: str, default: bool | None = False) -> None:
        flags.DEFINE_bool(name, default, help, flag_values=self._flags)

    def choice(self, name: str, help: str, choices: list[str], required: bool = False) -> None:
        flags.DEFINE_enum(
            name, None if required else choices[0], choices, self._noted(name, help, required), flag_values=self._flags
        )

    def optional_choice(self, name: str, help: str, choices: list[str]) -> None:
        flags.DEFINE_enum(name, None, choices, help, flag_values=self._flags)

    def config(self) -> None:
        self.text(
            "config",
            "FILE.py or a name such as anet_cd, with variants as in anet_cd:small,vslnet.",
            required=True,
        )
        self.overrides()

    def overrides(self) -> None:
        self._takes_overrides = True

    def overwrite(self) -> None:
        """Every command that writes has it, and passes each output through `Arguments.claim` before it works."""
        self.switch("overwrite", "Replace files that this command did not itself write. An input is never replaced.")

    def model(self) -> None:
        self.text("model", "A run folder or a model folder.", required=True)

    def encoding(self) -> None:
        self.text("encoding", "The encoding of text files that are not UTF, where the guess is wrong.", "")

    def json(self) -> None:
        self.switch("json", "Print one JSON value, and nothing else, on standard output.")

    def positional(self, name: str) -> None:
        self._positional = name

    def help(self, argv: Sequence[str] = ()) -> str:
        """With a --config among `argv`, the keys have that config's values, and its own classes' options."""
        lines = [f"Usage: caem {self._command} [flags] {self._positional}".rstrip(), self._summary, ""]
        lines.append(self._flags.get_help(include_special_flags=False).split(":\n", 1)[1])
        if self._takes_overrides:
            lines += ["", self._help_on_keys(argv)]
        return "\n".join(lines)

    def _help_on_keys(self, argv: Sequence[str]) -> str:
        from caem_jax.config import flat, loading, reference, schema

        if "config" not in self._flags or ("model" in self._flags and not any(w.startswith("--config=") for w in argv)):
            keys = [key for key in schema.declared_keys().values() if key.at_inference or key.base]
            return "Config keys that a trained model may be given:\n" + reference.help_text(keys, None)
        overrides, rest = _split_overrides(list(argv))
        spec = next((word.removeprefix("--config=") for word in rest if word.startswith("--config=")), "custom")
        values = flat.flatten(loading.load_config(spec, overrides).to_dict())
        return f"Config keys, with their values in {spec}:\n" + reference.help_text(
            schema.keys_of(values).values(), values
        )

    def parse(self, argv: list[str]) -> Arguments:
        overrides, rest = _split_overrides(argv) if self._takes_overrides else ({}, argv)
        see_help = f"See `caem {self._command} --help`."
        try:
            _, *positional = self._flags(["caem", *rest])
        except flags.Error as error:
            raise CaemError(f"{str(error).rstrip('.')}. {see_help}") from None
        if positional and not self._positional:
            raise CaemError(f"{self._command} does not take the argument {positional[0]!r}. {see_help}")
        if lacking := [f"--{name}" for name in self._required if not self._flags[name].value]:
            raise CaemError(f"{self._command} needs {' and '.join(lacking)}. {see_help}")
        return Arguments(self._flags, overrides, positional)


def _split_overrides(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    overrides, rest, pending = {}, [], list(argv)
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


def parse_seeds(text: str) -> list[int]:
    if not all(seed.strip().isdecimal() for seed in text.split(",")):
        raise CaemError(f"--seeds must be whole numbers joined by commas, as in 0,1,2, not {text!r}.")
    return [int(seed) for seed in text.split(",")]
