"""Paths, atomic writes and locks, for local folders and gs:// buckets, and how processes share a machine or a job."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import socket
import stat
import tempfile
import unicodedata
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from etils import epath

from caem_jax.errors import CaemError, quoted

Path: TypeAlias = epath.Path
PathLike = str | os.PathLike[str]
_YEAR = 365 * 24 * 3600


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def is_on_the_hub(path: PathLike) -> bool:
    return os.fspath(path).startswith("hf://")


def absolute(path: PathLike) -> Path:
    if not is_remote(path):
        return Path(os.path.abspath(os.path.expanduser(path)))
    import fsspec.config

    # gcsfs would keep each listing for ever, and so miss what other hosts and TensorStore write.
    # It reads this setting when the first gs:// path is used.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return Path(path)


def path_list(value: str) -> list[Path]:
    """One path, or several joined by commas. A name that exists with its commas is one path."""
    if value and absolute(value).exists():
        return [absolute(value)]
    return [absolute(part.strip()) for part in value.split(",") if part.strip()]


def data_dir() -> Path:
    """Where TFDS keeps prepared data. Downloads and caches go there too."""
    return absolute(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")


def cache_dir() -> Path:
    """What can be computed again. Its files tell of users' sentences and videos, so they are written as private."""
    return data_dir() / "caem_cache"


def user_cache() -> Path:
    """This machine's place for indexes, compiled programs and copies of buckets."""
    return absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "caem_jax"


def require_encoding(encoding: str) -> None:
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise CaemError(f"{quoted(encoding)} is not an encoding. Give one such as windows-1250 or gbk.") from None


def shown(path: PathLike) -> str:
    """A path as valid text, even where its bytes are not UTF-8. Feature files and labels both spell a video so."""
    return os.fsencode(path).decode(errors="backslashreplace")


def visible_files(folder: Path) -> list[Path]:
    """A folder's entries by name, without hidden ones and office lock files."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))


def size(path: Path) -> int:
    """A file's bytes. `Path.stat` also looks up a local file's owner, who may have no name in a container."""
    return path.stat().length if is_remote(path) else os.path.getsize(path)


def files_under(folder: Path) -> Iterator[Path]:
    """Every file at any depth. `Path.walk` drops the gs:// from a bucket's paths."""
    for entry in sorted(folder.iterdir()):
        if entry.is_dir():
            yield from files_under(entry)
        else:
            yield entry


def move_folder(source: Path, target: Path) -> None:
    """A bucket cannot rename a folder, so there all its files are copied before any is deleted."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not is_remote(source):
        source.rename(target)
        return
    for path in files_under(source):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        path.copy(copy)
    source.rmtree()


def signature(path: Path) -> tuple[Any, ...]:
    """Changes whenever the file is rewritten or replaced, even with its size and date kept."""
    if is_remote(path):
        remote = path.stat()
        return str(path), remote.length, remote.mtime
    local = os.stat(path)
    return str(path), local.st_size, local.st_mtime_ns, local.st_ctime_ns, local.st_ino


def digest_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def digest(value: Any) -> str:
    """A short fingerprint of JSON-like data."""
    return digest_bytes(json.dumps(value, sort_keys=True).encode())


def folded(name: str) -> str:
    """The same for all spellings of a name that people take for one."""
    return unicodedata.normalize("NFC", name).casefold()


def resolved(path: PathLike) -> Path:
    """With every link followed, so that writing replaces a link's target and not the link."""
    return absolute(path if is_remote(path) else os.path.realpath(absolute(path)))


def _machine() -> str:
    return digest(socket.gethostname())[:8]


def writer_of(path: Path) -> tuple[str, int] | None:
    """The machine and the process that a half-written file is named after. Format 1's names have neither."""
    found = re.fullmatch(r"\..+\.(?:([0-9a-f]{8})-(\d{1,9})-)?[0-9a-f]{8}\.(?:partial|old)", path.name)
    return (found[1] or "", int(found[2] or 0)) if found else None


def _remove_abandoned(folder: Path) -> None:
    """Half-written files whose process has died. Another machine's processes cannot be asked."""
    for path in () if is_remote(folder) else list(folder.glob(".*.partial")):
        try:
            writer = writer_of(path)
            if writer and writer[0] == _machine():
                os.kill(writer[1], 0)
        except ProcessLookupError:
            with contextlib.suppress(OSError):  # Another process may be removing it too.
                (shutil.rmtree if path.is_dir() else os.unlink)(path)
        except PermissionError:
            pass  # It lives, under another user.


def _beside(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name[:50]}.{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.{purpose}")


@contextlib.contextmanager
def atomic_file(path: PathLike, private: bool = False, tidy: bool = True) -> Iterator[Path]:
    """Yields a path to write. It becomes `path` when the block ends well, and is removed otherwise.

    A `private` file on a local disk can be read by this user alone from its first byte on. To `tidy` up after
    killed writers takes a listing of the folder.
    """
    target = resolved(path)
    if target.is_dir():
        raise CaemError(f"{target} is a folder. Give the name of a file to write.")
    target.parent.mkdir(parents=True, exist_ok=True)
    if tidy:
        _remove_abandoned(target.parent)
    partial = _beside(target, "partial")
    try:
        if private and not is_remote(partial):
            os.close(os.open(partial, os.O_CREAT | os.O_EXCL, 0o600))
        yield partial
        if not is_remote(partial):
            with open(partial, "rb") as written:
                os.fsync(written.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno and (error.filename is None or partial.name in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(target)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_local_file(path: PathLike) -> Iterator[str]:
    """As `atomic_file`, for libraries that can write to a local disk only."""
    with atomic_file(path) as partial:
        if not is_remote(partial):
            yield os.fspath(partial)
            return
        with tempfile.NamedTemporaryFile() as local:
            yield local.name
            Path(local.name).copy(partial)


@contextlib.contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """As `atomic_file`, for a folder. A bucket cannot rename one, so there files go in place."""
    target = resolved(path)
    if is_remote(target):
        target.mkdir(parents=True, exist_ok=True)
        yield target
        return
    partial = _beside(target, "partial")
    old = _beside(target, "old")
    partial.mkdir(parents=True)
    _remove_abandoned(target.parent)
    try:
        yield partial
        if target.exists():
            target.rename(old)
        partial.rename(target)
    except OSError as error:
        if error.errno:
            error.filename = str(error.filename or partial).replace(str(partial), str(target))
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        if target.exists():
            shutil.rmtree(old, ignore_errors=True)


def make_private(path: PathLike) -> None:
    """Closes a local file or folder to other users. One that is another user's, or on a drive without modes, stays."""
    with contextlib.suppress(OSError):
        mode = os.stat(path).st_mode
        if mode & 0o077:
            os.chmod(path, mode & 0o700)


def restrict_permissions_like(sources: Iterable[Path], folder: Path) -> None:
    """Closes a local folder to its group, and to others, if any of the local `sources` is closed to them."""
    mode = os.stat(folder).st_mode
    for source in (os.stat(path) for path in sources if not is_remote(path)):
        if not source.st_mode & stat.S_IROTH:
            mode &= ~stat.S_IRWXO
            if not source.st_mode & stat.S_IRGRP or source.st_gid != os.stat(folder).st_gid:
                mode &= ~stat.S_IRWXG
    with contextlib.suppress(OSError):  # A drive may have no modes.
        os.chmod(folder, mode)


def copy_access(source: PathLike, target: PathLike) -> None:
    """Gives `target` the owner, group, mode and access list of `source`, as far as this user may."""
    wanted = os.stat(source)
    for owner in (-1, wanted.st_uid):  # Only root can give a file away, but a member can give it to the group.
        with contextlib.suppress(OSError):
            os.chown(target, owner, wanted.st_gid)
    with contextlib.suppress(OSError):
        shutil.copystat(source, target)
        os.utime(target)
        if os.stat(target).st_gid != wanted.st_gid:
            os.chmod(target, wanted.st_mode & 0o707)


def write_bytes(path: PathLike, content: bytes, private: bool = False) -> None:
    with atomic_file(path, private) as partial:
        partial.write_bytes(content)


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode("utf-8", errors="replace"))


def write_json(path: PathLike, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_json_lines(path: PathLike, values: list[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(value) + "\n" for value in values))


def read_versioned_json(path: Path, newest_format: int) -> dict[str, Any]:
    """Reads one of our own JSON files, refusing a format newer than this release knows."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise CaemError(f"{path} is damaged or was not written by caem-jax. Restore it from a copy.") from error
    if version > newest_format:
        raise CaemError(
            f"{path} has format {version}, and this caem-jax reads formats up to {newest_format}. Upgrade caem-jax."
        )
    return content


@contextlib.contextmanager
def locked(path: Path, busy_message: str | None = None) -> Iterator[None]:
    """Holds a lock that ends with the process. Waits for it, or fails at once given a message.

    Buckets have no locks, so there it holds nothing.
    """
    if is_remote(path):
        yield
        return
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(os.fspath(path), timeout=0 if busy_message else -1)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise CaemError(busy_message) from None
    try:
        yield
    finally:
        lock.release()


def usable_cores() -> int:
    """Those that a scheduler leaves this process. macOS tells only the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def wait_for_all_processes(name: str) -> None:
    """A barrier that outlasts preparing a large data set or transcribing, which a collective would not."""
    import jax

    if jax.process_count() > 1:
        import orbax.checkpoint as ocp

        ocp.multihost.get_barrier_sync_fn()(key=name, timeout_ms=_YEAR * 1000)
