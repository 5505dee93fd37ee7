"""The parts of the docs that follow from the code. Run this file to write them again."""

import inspect
import re

from helpers import ROOT

import caem_jax
from caem_jax.config import reference, schema

_INTRODUCTION = """# API reference

These are all the names that `import caem_jax` gives, with their docstrings. [Python](python.md) and
[Extending](extending.md) show them in use. In shapes, b counts the examples of a batch.
"""


def configuration_page():
    table = reference.markdown_table(schema.declared_keys().values())
    page = (ROOT / "docs" / "configuration.md").read_text()
    return re.sub(r"(?m)^\| Key \| Default .*\n(\|.*\n)+", lambda _: table + "\n", page)


def _as_markdown(docstring):
    def section(found):
        entries = re.split(r"\n(?=\S)", inspect.cleandoc("\n" + found[2]))
        if found[1] == "Returns":
            return "Returns: " + " ".join(" ".join(entries).split()) + "\n"
        return "".join("- `{}`: {}\n".format(*" ".join(entry.split()).split(": ", 1)) for entry in entries)

    return re.sub(r"(?m)^(Args|Attributes|Returns|Raises):\n((?: .*\n?)+)", section, docstring).strip()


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


def api_page():
    blocks = [_INTRODUCTION.strip()]
    for name in caem_jax.__all__:
        value = getattr(caem_jax, name)
        blocks.append(f"## {name}")
        if not inspect.isclass(value):
            blocks.append(f"`{_call(name, value)}`")
        blocks.append(_as_markdown(inspect.getdoc(value)))
        for member_name, member in public_members(value).items() if inspect.isclass(value) else ():
            if member.__doc__:
                title = member_name if isinstance(member, property) else _call(member_name, member)
                blocks += [f"**`{name}.{title}`**", _as_markdown(inspect.cleandoc(member.__doc__))]
    return "\n\n".join(blocks) + "\n"


PAGES = {"configuration.md": configuration_page, "api.md": api_page}

if __name__ == "__main__":
    for page, make in PAGES.items():
        (ROOT / "docs" / page).write_text(make())
