import ast
import dataclasses
import inspect
import pkgutil
import re
import textwrap

import flax.linen as nn
import pytest
from generated_docs import REFERENCE, reference_page
from helpers import ROOT

import caem_jax
from caem_jax.main import commands


def test_the_reference_is_current_and_has_every_flag_and_route():
    pytest.importorskip("fastapi", reason="needs the web extra")
    from caem_jax.web.routes import router

    assert REFERENCE.read_text() == reference_page(), "Run: python tests/generated_docs.py"
    assert all(flag.help.endswith(".") for command in commands().values() for flag in command.flags)
    assert all(route.description for route in router.routes)


def arguments_of(value):
    """A class's are those of its constructor, but for private ones and those that Flax adds to every module."""
    if inspect.ismodule(value) or (inspect.isclass(value) and issubclass(value, Exception | list)):
        return []
    flax = {"parent", "name"} if inspect.isclass(value) and issubclass(value, nn.Module) else set()
    return [name for name in inspect.signature(value).parameters if name not in flax and not name.startswith("_")]


@pytest.mark.parametrize("name", caem_jax.__all__)
def test_an_export_documents_its_arguments(name):
    value = getattr(caem_jax, name)
    assert value.__doc__
    described = set(re.findall(r"(?m)^ +\**(\w+): ", value.__doc__))
    if dataclasses.is_dataclass(value):  # A field that is a config key is described with that key.
        described |= {field.name for field in dataclasses.fields(value) if field.metadata}
    assert [each for each in arguments_of(value) if each not in described] == []


ENTRY_POINTS = ["Grounder", "ZeroShot", "VideoLibrary", "Extractor", "FrameReader"]
ENTRY_POINTS += [name for name in caem_jax.__all__ if inspect.isfunction(getattr(caem_jax, name))]


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_an_entry_point_shows_a_call_that_fits_it(name):
    value = getattr(caem_jax, name)
    example = ast.parse(textwrap.dedent(value.__doc__.partition("Example:")[2]))
    calls = [node for node in ast.walk(example) if isinstance(node, ast.Call)]
    calls = [call for call in calls if ast.unparse(call.func).startswith(f"caem_jax.{name}")]
    assert calls
    for call in calls:
        called = pkgutil.resolve_name(ast.unparse(call.func).partition("(")[0])
        if "(" not in ast.unparse(call.func):
            inspect.signature(called).bind(*call.args, **{word.arg: word for word in call.keywords})


def test_every_page_that_the_code_cites_exists():
    sources = [path for path in (ROOT / "caem_jax").rglob("*") if path.suffix in (".py", ".js", ".html")]
    cited = {page for path in sources for page in re.findall(r"docs/\w+\.md", path.read_text())}
    assert cited and {page for page in cited if not (ROOT / page).exists()} == set()


def anchors(page):
    text = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)}


def test_every_link_between_pages_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "third_party" / "README.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
