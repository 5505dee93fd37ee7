"""The page of the docs that follows from the code. Run this file to write it again."""

import inspect
import re

from helpers import ROOT

import caem_jax
from caem_jax.config.settings import declared_keys
from caem_jax.keys import in_order, spelt
from caem_jax.main import commands

_INTRODUCTION = """# Reference

This page is generated from the code. It lists every [command's flags](#commands), every [config key](#config-keys),
every [route of the server](#routes) and every [name of the Python API](#python).
"""


def _row(*cells):
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"


def _commands():
    yield "## Commands"
    yield "Every command also takes `--verbose`, which shows the libraries' messages. `--noNAME` turns a switch off."
    for name, command in commands().items():
        yield f"### caem {name}"
        keys = " It takes `--config.KEY=VALUE` too." if command.takes_keys else ""
        yield command.summary + (f" Its arguments are {command.positional}." if command.positional else "") + keys
        rows = []
        for flag in command.flags:
            default = "required" if flag.is_required else spelt(flag.default) if flag.default else ""
            choices = f" It is one of {', '.join(flag.choices)}." if flag.choices else ""
            rows.append(_row(f"`--{flag.name}`", default, flag.help + choices))
        yield "\n".join(["| Flag | Default | Meaning |", "|---|---|---|", *rows])


def _keys():
    yield "## Config keys"
    yield (
        "The defaults are the paper's values, except for the objective, which the variant `printed` restores. "
        "The last column says when a key may differ from the one that a run began "
        "with: when the run resumes, or when a trained model is given it by `evaluate`, `predict` or `export`. A loss "
        "weight of 0 removes its term. A key that takes an import path lets you [bring your own part](extending.md)."
    )
    changes = {"same": [], "same content": ["on resume, if the content is the same"], "any": ["on resume"]}
    rows = [
        _row(
            f"`{key.name}`",
            spelt(default),
            key.meaning(),
            "; ".join(
                changes[key.on_resume] + ["to go on for longer"] * key.may_grow + ["at inference"] * key.at_inference
            ),
        )
        for key, default in in_order((key, key.default) for key in declared_keys().values())
    ]
    yield "\n".join(["| Key | Default | Meaning | May change |", "|---|---|---|---|", *rows])


def _routes():
    from caem_jax.web.routes import router

    yield "## Routes"
    yield "A running server describes their parameters and answers at `/openapi.json`."
    rows = [
        _row(f"`{method} {route.path}`", " ".join(route.description.split()))
        for route in router.routes
        for method in sorted(route.methods - {"HEAD"})
    ]
    yield "\n".join(["| Route | Meaning |", "|---|---|", *rows])


def _as_markdown(docstring):
    def section(found):
        entries = re.split(r"\n(?=\S)", inspect.cleandoc("\n" + found[2]))
        if found[1] == "Example":
            return f"```python\n{inspect.cleandoc(chr(10) + found[2])}\n```\n"
        if found[1] == "Returns":
            return "Returns: " + " ".join(" ".join(entries).split()) + "\n"
        return "".join("- `{}`: {}\n".format(*" ".join(entry.split()).split(": ", 1)) for entry in entries)

    return re.sub(r"(?m)^(Args|Attributes|Returns|Raises|Example):\n((?: .*\n?)+)", section, docstring).strip()


def _call(name, function):
    parameters = [
        p.replace(annotation=p.empty, default=... if " at 0x" in repr(p.default) else p.default)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("Ellipsis", "...")


def public_members(kind):
    found = {name: getattr(kind, name) for name in vars(kind) if not name.startswith("_")}
    return {name: member for name, member in found.items() if inspect.isroutine(member) or isinstance(member, property)}


def reference_page():
    blocks = [_INTRODUCTION.strip(), *_commands(), *_keys(), *_routes(), "## Python"]
    blocks.append("These are all the names that `import caem_jax` gives. In shapes, b counts the examples of a batch.")
    for name in caem_jax.__all__:
        value = getattr(caem_jax, name)
        blocks.append(f"### {name}")
        if inspect.isfunction(value):
            blocks.append(f"`{_call(name, value)}`")
        blocks.append(_as_markdown(inspect.getdoc(value)))
        for member_name, member in public_members(value).items() if inspect.isclass(value) else ():
            if member.__doc__:
                title = (
                    _call(member_name, member)
                    if inspect.isfunction(member) or inspect.ismethod(member)
                    else member_name
                )
                blocks += [f"**`{name}.{title}`**", _as_markdown(inspect.cleandoc(member.__doc__))]
    return "\n\n".join(blocks) + "\n"


REFERENCE = ROOT / "docs" / "reference.md"

if __name__ == "__main__":
    REFERENCE.write_text(reference_page())
