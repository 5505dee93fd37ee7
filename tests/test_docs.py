import inspect
import re

import pytest
from generated_docs import PAGES
from helpers import ROOT

import caem_jax


@pytest.mark.parametrize("page", PAGES)
def test_a_generated_page_is_current(page):
    assert (ROOT / "docs" / page).read_text() == PAGES[page](), "Run: python tests/generated_docs.py"


@pytest.mark.parametrize("name", caem_jax.__all__)
def test_an_export_documents_its_arguments(name):
    value = getattr(caem_jax, name)
    arguments = getattr(value, "_fields", ()) if inspect.isclass(value) else inspect.signature(value).parameters
    assert value.__doc__ and all(re.search(rf"(?m)^ +\**{each}: ", value.__doc__) for each in arguments)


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
