"""Small files of an index that carry their own checksum, and the place where whatever cannot be read is put."""

import contextlib
import json
import logging
import uuid
from typing import Any

from caem_jax import files

logger = logging.getLogger(__name__)


def write(path: files.Path, value: Any) -> None:
    with files.atomic_file(path, private=True, tidy=False) as partial:
        partial.write_text(json.dumps({"value": value, "checksum": files.digest(value)}))


def read(path: files.Path) -> Any:
    """None if there is no such file, or if it is damaged."""
    try:
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            record = json.loads(path.read_bytes())
            if record["checksum"] == files.digest(record["value"]):
                return record["value"]
    except FileNotFoundError:
        return None
    set_aside(path, "is damaged")
    return None


def set_aside(path: files.Path, reason: str) -> None:
    aside = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.damaged")
    with contextlib.suppress(FileNotFoundError):  # Another process has met it too.
        path.rename(aside)
        logger.warning("%s %s, so it is set aside as %s, and made again.", path, reason, aside.name)
