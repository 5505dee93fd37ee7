"""A user's own classes. Code is loaded only when the user names it, and never because a stored config does."""

import importlib
import inspect
import os
import pathlib
import re
import sys
import traceback
import types
from typing import Any

from caem_jax import files
from caem_jax.errors import CaemError, quoted, some_of
from caem_jax.keys import Key, is_import_path

_FILE_MODULE = "_caem_file_"
_named: dict[str, type] = {}  # by import path: the classes that the user has named in this process


def paths_in(key: Key, value: str) -> list[str]:
    if key.base is None:
        return []
    # A comma ends a path only after a class's name, since a folder's name may hold one.
    values = re.findall(r"\s*(.+?:\w+)\s*(?:,|$)", value) if key.many else [value]
    return [path for path in values if is_import_path(path)]


def run_file(path: pathlib.Path) -> types.ModuleType:
    """The module of a Python file, which runs again whenever its content has changed."""
    path, source = path.resolve(), path.read_bytes()
    name = _FILE_MODULE + files.digest_bytes(bytes(path) + source)
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        try:
            # From the source, since cached bytecode misses an edit within one second that keeps the size.
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import(key: Key, path: str) -> Any:
    where, _, name = path.rpartition(":")
    if where.endswith(".py"):
        file = pathlib.Path(where).expanduser()
        if not file.is_file():
            raise CaemError(f"{key.name} names {path}, but there is no file {file.absolute()}. Check the path.")
        module = run_file(file)
    else:
        missing = CaemError(
            f"{key.name} names {path}, but Python finds no module {where}. "
            f"Install it, add its folder to PYTHONPATH, or name its file, as in my_idea.py:{name}."
        )
        if not all(word.isidentifier() for word in where.split(".")):
            raise missing
        try:
            module = importlib.import_module(where)
        except ModuleNotFoundError as error:
            if not f"{where}.".startswith(f"{error.name}."):
                raise  # It is the user's module that failed.
            raise missing from None
    if not hasattr(module, name) and path in _named:
        return _named[path]  # It was defined inside a function, and given as a class.
    if not hasattr(module, name):
        fitting = [other for other, value in vars(module).items() if _is_part(key, value)]
        remedy = f"Did you mean {some_of(fitting)}?" if fitting else "Check the class's name."
        raise CaemError(f"{key.name} names {path}, but {where} has no {name}. {remedy}")
    return getattr(module, name)


def _is_part(key: Key, value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, key.base or ()) and value is not key.base


def _require_part(key: Key, kind: Any) -> None:
    name = getattr(kind, "__name__", quoted(kind))
    base = getattr(key.base, "__name__", "")
    if not _is_part(key, kind):
        raise CaemError(f"{key.name} needs a subclass of caem_jax.{base}, which {name} is not. See docs/extending.md.")
    if inspect.isabstract(kind):
        lacking = ", ".join(sorted(vars(kind)["__abstractmethods__"]))
        raise CaemError(f"{name} lacks {lacking}, which every {base} must define. See docs/extending.md.")
    if vars(kind).get("__annotations__") and "__dataclass_fields__" not in vars(kind):
        raise CaemError(f"{name} has fields. Put @dataclasses.dataclass(frozen=True, kw_only=True) above it.")


def _load_one(key: Key, given: Any) -> str:
    kind = _import(key, given) if isinstance(given, str) else given
    _require_part(key, kind)
    module = kind.__module__
    path = f"{sys.modules[module].__file__ if module.startswith(_FILE_MODULE) else module}:{kind.__name__}"
    _named[path] = kind
    return path


def load(key: Key, value: Any) -> str:
    """Loads the classes that the user gave for `key`, as classes or import paths, and returns the value to store."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        given = value if key.many and isinstance(value, list | tuple) else [value]
        return ",".join(_load_one(key, each) for each in given)
    if key.many and re.sub(r"[\s,]", "", value) != re.sub(r"[\s,]", "", "".join(paths_in(key, value))):
        raise CaemError(f"{key.name} takes import paths joined by commas, as in my_idea.py:Mine, not {quoted(value)}.")
    if value.endswith(".py"):
        raise CaemError(f"{key.name} names the file {value} but no class in it. Write {value}:CLASS.")
    return ",".join(_load_one(key, path) for path in paths_in(key, value)) or value


def loaded(path: str) -> type | None:
    return _named.get(path)


def source_files(kind: type) -> set[pathlib.Path]:
    """The user's files that define this class and its bases. A notebook has none."""
    names = {base.__module__ for base in kind.__mro__ if not base.__module__.startswith("caem_jax.")}
    found = (getattr(sys.modules.get(name), "__file__", None) for name in names - sys.stdlib_module_names)
    return {pathlib.Path(file) for file in found if file and file.endswith(".py") and os.path.isfile(file)}


def came_through_users_code(error: BaseException) -> bool:
    modules = {kind.__module__ for kind in _named.values()}
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name.startswith(_FILE_MODULE) or name in modules for name in names)
