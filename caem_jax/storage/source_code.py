"""What a run records of the code that trained it, and how that differs from the code at hand."""

import ast
import contextlib
import functools
import importlib.metadata
import json
import pathlib
import subprocess
from collections.abc import Iterable, Mapping
from typing import Any

from caem_jax import __version__, files
from caem_jax.config import parts
from caem_jax.config.settings import Settings

PACKAGE = pathlib.Path(__file__).parent.parent
UNRECORDED: dict[str, Any] = {"version": None, "commit": None, "fingerprint": None, "classes": {}}  # up to 0.3


def record(settings: Settings) -> dict[str, Any]:
    return {"version": __version__, "commit": _commit(), "fingerprint": _network(), "classes": _classes(settings)}


def changed_classes(recorded: Mapping[str, Any], settings: Settings) -> list[str]:
    """The user's classes, as far as they are loaded."""
    return [name for name, now in _classes(settings).items() if recorded["classes"].get(name, now) != now]


def describe_change(recorded: Mapping[str, Any], settings: Settings) -> str:
    """The end of a sentence about a run, or nothing. Another version's network differs as a matter of course."""
    changes = [f"the file of {name} has changed" for name in changed_classes(recorded, settings)]
    if recorded["version"] == __version__ and recorded["fingerprint"] != _network():
        commit = f", at commit {recorded['commit'][:7]}" if recorded["commit"] else ""
        changes.append(
            f"the networks and losses of caem-jax {__version__} have changed "
            f"(fingerprint {recorded['fingerprint']} then{commit}, and {_network()} now)"
        )
    return f"was trained with other code: {' and '.join(changes)}." if changes else ""


def fingerprint(sources: Iterable[pathlib.Path]) -> str:
    """The same under any comments, docstrings, layout, file names and version of Python."""
    return files.digest(sorted(files.digest(_structure(ast.parse(file.read_bytes()))) for file in sources))


def _structure(node: Any) -> Any:
    """Not `ast.dump`, which shows the empty fields that each Python adds."""
    if isinstance(node, list):
        return [_structure(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.JoinedStr):  # Some Pythons leave empty pieces in an f-string.
        return [_structure(piece) for piece in node.values if not (isinstance(piece, ast.Constant) and not piece.value)]
    if isinstance(node, ast.AST):
        fields = {name: _structure(value) for name, value in ast.iter_fields(node) if value is not None}
        return [type(node).__name__, {name: value for name, value in fields.items() if value}]
    return ascii(node)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


@functools.cache  # A process goes on with the code that it imported.
def _network() -> str:
    return fingerprint(file for name in ("paper", "backbones") for file in (PACKAGE / name).rglob("[!.]*.py"))


def _classes(settings: Settings) -> dict[str, str]:
    return {kind.__name__: fingerprint(parts.source_files(kind)) for kind in settings.own_classes()}


@functools.cache
def _commit() -> str | None:
    """Of a checkout, or of an install from a git address. A wheel has none."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", f"--git-dir={PACKAGE.parent / '.git'}", "rev-parse", "HEAD"]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).strip()
    for installed in importlib.metadata.distributions(name="caem-jax", path=[str(PACKAGE.parent)]):
        return json.loads(installed.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    return None
