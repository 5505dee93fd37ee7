"""Search and the page keep apart from the rest. The import contracts hold the modules, and this the remainder."""

import ast
import subprocess
import sys

import pytest
from helpers import ROOT, TINY, flags

WING = ("caem_jax.search", "caem_jax.web")
ITS_LIBRARIES = ("av", "ctranslate2", "fastapi", "faster_whisper", "opentimelineio", "pydantic", "starlette", "uvicorn")


def defined_in(file):
    body = ast.parse(file.read_text()).body
    statements = [node for node in body if isinstance(node, ast.Assign | ast.AnnAssign)]
    assigned = {name.id for node in statements for name in ast.walk(node) if is_assigned(name)}
    return assigned | {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def is_assigned(node):
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def names_from_the_rest(file):
    """Each with its module's file, whether it is imported by name or used as `module.name`."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("caem_jax") and not node.module.startswith(WING):
            place = ROOT / node.module.replace(".", "/")
            for name in node.names:
                if place.is_dir():
                    uses = [use for use in nodes if isinstance(use, ast.Attribute) and isinstance(use.value, ast.Name)]
                    yield from ((place / f"{name.name}.py", use.attr) for use in uses if use.value.id == name.name)
                else:
                    yield place.with_suffix(".py"), name.name


def test_they_use_no_private_name_and_no_re_export():
    files = [file for package in WING for file in (ROOT / package.replace(".", "/")).rglob("*.py")]
    used = {use for file in files for use in names_from_the_rest(file)}
    assert (ROOT / "caem_jax" / "files.py", "digest") in used
    defined = {module: defined_in(module) for module in {module for module, _ in used}}
    assert not [(module, name) for module, name in used if name.startswith("_") or name not in defined[module]]


@pytest.mark.slow
def test_training_and_scoring_load_nothing_of_them(tmp_path):
    train = ["--config=demo", *flags(TINY), f"--workdir={tmp_path / 'run'}"]
    labels = tmp_path / "labels.csv"
    labels.write_text("video,start,end,query\na,1,2,a door opens\n")
    score = ["score", f"--annotations={labels}", f"--predictions={labels}"]
    program = f"""
import sys
from caem_jax.main import main
assert main({train}) == main({score}) == 0
loaded = sys.modules.keys() & {set(WING + ITS_LIBRARIES)}
assert not loaded, loaded
"""
    ended = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
