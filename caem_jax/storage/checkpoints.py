"""Orbax checkpoints of a tree of arrays and a JSON record. The only module that imports Orbax."""

import contextlib
import logging
import re
import sys
import uuid
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from caem_jax import files
from caem_jax.errors import CaemError, CheckpointNotWritten, argument
from caem_jax.files import wait_for_all_processes

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# What TensorStore reports for a file that is missing, cut short or overwritten.
_DAMAGE_STATUSES = ("DATA_LOSS", "FAILED_PRECONDITION", "INVALID_ARGUMENT", "NOT_FOUND", "OUT_OF_RANGE")
_ECHO = "Event loop is closed"


class _Damaged(CaemError):
    """The checkpoint's own files are at fault, so reading it again cannot help."""


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error


def _shows_damage(error: BaseException) -> bool:
    """Whether a file is missing or cannot be parsed. A timeout, or a lack of memory or permission, shows neither."""
    if isinstance(error, ValueError) and (status := re.match(r"([A-Z_]+): ", str(error))):
        return status[1] in _DAMAGE_STATUSES
    return isinstance(error, FileNotFoundError | KeyError | TypeError | ValueError)


@jax.jit
def _checksum(tree: Any) -> jax.Array:
    """The sum of all bits modulo 2³², the same under any sharding. Orbax would not notice flipped ones."""
    return jnp.stack([jax.lax.bitcast_convert_type(leaf, jnp.uint32).sum() for leaf in jax.tree.leaves(tree)]).sum()


class Checkpoints(contextlib.AbstractContextManager["Checkpoints"]):
    """A run's checkpoints. They are saved in the background, and an old one goes only once a newer one is whole."""

    def __init__(self, folder: files.Path, keep: int = 0, read_only: bool = False) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep or None,
            read_only=read_only,
            create=not read_only,
            cleanup_tmp_directories=not read_only,
        )
        self._manager = ocp.CheckpointManager(folder, options=options, item_names=("arrays", "record"))

    def __enter__(self) -> "Checkpoints":
        # After one array fails, TensorStore prints a traceback for each of the others, even before that is known.
        self._hooks = show, show_late = sys.excepthook, sys.unraisablehook
        sys.excepthook = lambda kind, error, trace: None if str(error) == _ECHO else show(kind, error, trace)
        sys.unraisablehook = lambda late: None if str(late.exc_value) == _ECHO else show_late(late)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._close(kind)
        finally:
            if isinstance(sys.exception(), CheckpointNotWritten):  # A save's echoes go on until the process ends.
                logging.getLogger("asyncio").addFilter(lambda record: "never retrieved" not in record.getMessage())
            else:
                sys.excepthook, sys.unraisablehook = self._hooks

    def _close(self, kind: type[BaseException] | None) -> None:
        if kind is None:
            with self._writing():
                self._manager.close()
        elif jax.process_count() == 1 or issubclass(kind, CaemError):  # Else a save may wait for a lost process.
            with contextlib.suppress(OSError, ValueError):  # The first error is the one to report.
                self._manager.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            # TensorStore gives a chain of paths, then the system's reason, then details in brackets.
            reason = getattr(error, "strerror", None) or str(error).split(" [")[0].rsplit(": ", 1)[-1]
            raise CheckpointNotWritten(
                f"Could not write a checkpoint in {self._folder} ({reason}). Earlier ones are kept. "
                "Free some space, and run the same command to resume."
            ) from error

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def save(self, step: int, arrays: Any, record: dict[str, Any]) -> None:
        record = record | {"format_version": FORMAT_VERSION, "checksum": int(jax.device_get(_checksum(arrays)))}
        items = ocp.args.Composite(arrays=ocp.args.StandardSave(arrays), record=ocp.args.JsonSave(record))
        with self._writing():
            self._manager.save(step, args=items, force=True)

    def wait(self) -> None:
        with self._writing():
            self._manager.wait_until_finished()

    def restore(self, step: int, target: Any) -> tuple[Any, dict[str, Any]]:
        """`target` gives shapes and shardings, so any topology can read any checkpoint."""
        folder = self._folder / str(step)
        try:
            record = files.read_versioned_json(folder / "record" / "metadata", FORMAT_VERSION)
            items = ocp.args.Composite(arrays=ocp.args.StandardRestore(target))
            arrays = self._manager.restore(step, args=items)["arrays"]
            if int(jax.device_get(_checksum(arrays))) != record["checksum"]:
                raise ValueError("its checksum does not match")
        except Exception as error:
            cause = _first_cause(error)
            reason = str(cause)[:200] or type(cause).__name__
            if isinstance(cause, CaemError):  # A newer release wrote it.
                raise
            if _shows_damage(cause):
                raise _Damaged(f"{folder} is damaged ({reason}). Use another step.") from error
            raise CaemError(
                f"Could not read {folder} ({reason}). It is left as it is. "
                "Check the free memory, the permissions and the network, and run the same command again."
            ) from error
        return arrays, record

    def restore_newest(self, target: Any) -> tuple[Any, dict[str, Any]] | None:
        """The newest checkpoint that is whole. Damaged newer ones are moved aside, not deleted."""
        steps = self.steps()
        damaged = []
        for step in reversed(steps):
            try:
                restored = self.restore(step, target)
            except _Damaged:
                damaged.append(step)
                continue
            if damaged:
                self._set_aside(damaged, step)
            return restored
        if steps:
            raise CaemError(
                f"No checkpoint in {self._folder} can be read. Restore one from a copy, or start a new "
                f"{argument('workdir')}."
            )
        return None

    def _set_aside(self, steps: list[int], good: int) -> None:
        aside = self._folder.with_name("damaged_checkpoints")
        wait_for_all_processes("damage_seen")
        for step in steps if jax.process_index() == 0 else ():
            logger.warning(
                "The checkpoint of step %d is damaged. It moves to %s, and step %d is used.", step, aside, good
            )
            files.move_folder(self._folder / str(step), aside / f"{step}_{uuid.uuid4().hex[:6]}")
        wait_for_all_processes("damage_moved")
        self._manager.reload()
