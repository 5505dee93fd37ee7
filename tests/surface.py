"""Describes the package's public surface. Run in a release's checkout, it prints that release's fixture."""

import ast
import importlib
import inspect
import json
import pathlib
import pkgutil

import caem_jax
from caem_jax import configuration, defaults
from caem_jax.commands import COMMANDS, arguments


def parameters(function):
    """Each as [name, kind, default]. A default is None if there is none, and "?" if it has no stable spelling."""

    def default(parameter):
        if parameter.default is parameter.empty:
            return None
        return "?" if "0x" in repr(parameter.default) else repr(parameter.default)

    return [[p.name, p.kind.name, default(p)] for p in inspect.signature(function).parameters.values()]


def _defined_names(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name))


def members(kind):
    """The public names that a class or its bases in the package define, or set on `self`."""
    names = set()
    for base in (base for base in kind.__mro__ if base.__module__.startswith("caem_jax")):
        (tree,) = ast.parse(inspect.getsource(base)).body
        names.update(_defined_names(tree.body))
        for node in ast.walk(tree):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                names.add(node.attr)
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def _describe(value):
    if not getattr(value, "__module__", "").startswith("caem_jax") or not callable(value):
        return {}
    if not inspect.isclass(value):
        return {"parameters": parameters(value)}
    methods = {name: getattr(value, name, None) for name in members(value)}
    described = {
        "members": {
            name: parameters(m) if inspect.isroutine(m) and callable(m) else None for name, m in methods.items()
        }
    }
    if issubclass(value, tuple):
        described["fields"] = list(value._fields)
    return described if issubclass(value, Exception) else described | {"parameters": parameters(value)}


def names():
    found = {f"caem_jax:{name}": {} for name in caem_jax.__all__}
    for info in pkgutil.walk_packages(caem_jax.__path__, "caem_jax."):
        if "._" not in info.name:
            module = importlib.import_module(info.name)
            for name in _defined_names(ast.parse(pathlib.Path(module.__file__).read_text()).body):
                if not name.startswith("_"):
                    found[f"{info.name}:{name}"] = _describe(getattr(module, name))
    return found


def _every_flag():
    for command in COMMANDS:
        parser = arguments.Parser(command, "")
        importlib.import_module(f"caem_jax.commands.{command.replace('import', 'import_')}").define(parser)
        for name in parser._flags:
            yield f"{command} --{name}", parser._flags[name], name in parser._required


def text_flags():
    return {name for name, flag, _ in _every_flag() if flag.flag_type().endswith("string")}


def flags():
    return {
        name: {
            "type": type(flag).__name__,
            "default": flag.default,
            "required": is_required,
            "choices": getattr(flag.parser, "enum_values", None) or [],
        }
        for name, flag, is_required in _every_flag()
    }


def configs():
    """The default of every key under "", and what each bundled config and variant changes."""
    base = configuration.flatten(defaults.base_config().to_dict())
    found = {"": base}
    for name in configuration._bundled_configs():
        for variant in ("", *defaults.VARIANTS, *(f"small,{other}" for other in defaults.VARIANTS if other != "small")):
            values = configuration.flatten(configuration.load_config(f"{name}:{variant}").to_dict())
            found[f"{name}:{variant}"] = {key: value for key, value in values.items() if value != base[key]}
    return found


if __name__ == "__main__":
    parts = {"names": names(), "flags": flags(), "configs": configs()}
    blocks = (
        f'"{part}": {{\n'
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for part, entries in parts.items()
    )
    print("{\n" + ",\n".join(blocks) + "\n}")
