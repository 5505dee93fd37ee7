"""Errors that end a command with one message, and the pieces of which messages are made."""

import contextvars
import importlib
from collections.abc import Callable, Container, Iterable, Sequence
from types import ModuleType
from typing import Any


class CaemError(Exception):
    """A mistake that the user can mend. The message names the file, the place and the remedy."""

    exit_status = 2


class CheckFailed(CaemError):
    """This machine did not compute what it should have."""

    exit_status = 1


class CheckpointNotWritten(CaemError):
    """The disk or the bucket refused a checkpoint."""


class Diverged(CaemError):
    """The loss stopped being finite. `finished` holds the metrics of the seeds that trained beside it to the end."""

    exit_status = 3

    def __init__(self, message: str, finished: Sequence[dict] = ()) -> None:
        super().__init__(message)
        self.finished = finished


class DoesNotFit(CaemError):
    """The data or the seeds need more memory than a device has."""


class Stopped(CaemError):
    """A signal ended the run after a save; the same command resumes it."""

    exit_status = 75  # EX_TEMPFAIL


class Terminated(BaseException):
    """SIGTERM came outside the training loop. As with KeyboardInterrupt, no handler of errors may swallow it."""


def _as_in_python(name: str, value: object) -> str:
    if "." in name:
        return name if value is None else f"{name}={value}"
    return f"`{name}`" if value is None else f"{name}={value!r}"


# The last one holds, in every thread. A command adds its own while it runs.
wordings: list[Callable[[str, object], str]] = [_as_in_python]
# While a server answers, only these were given where it was started. A request names the others as Python does.
given_at_start: contextvars.ContextVar[Container[str]] = contextvars.ContextVar("given_at_start")


def argument(name: str, value: object = None) -> str:
    """An argument or a dotted config key for a message, perhaps with a value, worded as the user would give it.

    The result is plain text, which may be stored or sent. Call this when the message is made, and never at import.
    """
    word = wordings[-1] if name in given_at_start.get([name]) else _as_in_python
    return word(name, value)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module of an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CaemError(
            f"{purpose} needs the '{extra}' extra ({error}). In a checkout of caem-jax, run: pip install \".[{extra}]\""
        ) from error


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """The first few items for a message, with a count of the others."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def quoted(value: object, limit: int = 60) -> str:
    """A user's value for a message, cut short."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Columns padded to one width: the first `left` to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = (
        [cell.ljust(w) if at < left else cell.rjust(w) for at, (cell, w) in enumerate(zip(row, widths, strict=True))]
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)


def printable(problem: object) -> str:
    """A file's name may hold bytes that are not UTF-8, and JSON and SQLite cannot. Each is spelt as in \\xe9."""
    return str(problem).encode(errors="backslashreplace").decode().replace("\\udc", "\\x")


def require_shapes(**arguments: tuple[Any, str]) -> None:
    """Each argument is an array, or None, and its axes, such as "batch 2". Axes of one name must have one size."""
    sizes: dict[str, int] = {}
    for name, (array, pattern) in arguments.items():
        if array is None:
            continue
        axes = pattern.split()
        wanted = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
        shape = list(getattr(array, "shape", ()))
        pairs = zip(axes, shape, strict=False)
        if len(axes) != len(shape) or any(n != (int(a) if a.isdigit() else sizes.setdefault(a, n)) for a, n in pairs):
            raise CaemError(f"{name} must be an array of the shape [{wanted}], not {shape or type(array).__name__}.")
