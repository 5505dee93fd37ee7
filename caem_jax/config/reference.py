"""The keys in words, for `--help` and for the table in the docs."""

import textwrap
from collections.abc import Iterable

from caem_jax.config.keys import Key


def _in_order(keys: Iterable[Key]) -> list[Key]:
    return sorted(keys, key=lambda key: (key.name.startswith("options."), key.name.rpartition(".")[0], key.name))


def spelt(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _meaning(key: Key) -> str:
    return f"{key.help} It must be {key.allowed()}.".lstrip() if key.allowed() else key.help


def help_text(keys: Iterable[Key], values: dict[str, object] | None) -> str:
    lines = []
    for key in _in_order(keys):
        lines.append(f"  --config.{key.name}={spelt(values[key.name]) if values else 'VALUE'}")
        lines += textwrap.wrap(_meaning(key), 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def markdown_table(keys: Iterable[Key]) -> str:
    rows = ["| Key | Default | Meaning | May change |", "|---|---|---|---|"]
    for key in _in_order(keys):
        changes = {"same": [], "same content": ["on resume, if the content is the same"], "any": ["on resume"]}
        when = changes[key.on_resume] + (["at inference"] if key.at_inference else [])
        rows.append(f"| `{key.name}` | {spelt(key.default)} | {_meaning(key)} | {'; '.join(when)} |")
    return "\n".join(rows)
