"""A message names an argument, and each door words it."""

import ast
import concurrent.futures
import re

import pytest
from helpers import ROOT

import caem_jax
from caem_jax.commands.process import messages_to_stderr
from caem_jax.errors import CaemError, argument

WHOLE_COMMANDS = re.compile(r"`(caem|hf) [^`]*`|caem --config=.*|--git-dir")


@pytest.mark.parametrize(
    ("name", "value", "in_python", "as_flag"),
    [
        ("before", None, "`before`", "--before"),
        ("in_", "speech", "in_='speech'", "--in=speech"),
        ("overwrite", True, "overwrite=True", "--overwrite"),
        ("inclusive", False, "inclusive=False", "--noinclusive"),
        ("port", 0, "port=0", "--port=0"),
        ("seeds", [0, 1], "seeds=[0, 1]", "--seeds=0,1"),
        ("rows", {"A": "b"}, "rows={'A': 'b'}", "--row=A=b"),
        ("fields", "query=a b", "fields='query=a b'", "--fields='query=a b'"),
        ("data.features", None, "data.features", "--config.data.features"),
        ("model.hidden", 16, "model.hidden=16", "--config.model.hidden=16"),
    ],
)
def test_each_door_words_an_argument_in_every_thread(name, value, in_python, as_flag):
    with messages_to_stderr(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(argument, name, value).result() == as_flag
    assert argument(name, value) == in_python


def test_a_users_text_is_never_reworded(caem, write):
    truth = write("--split `split`.csv", "video,start,end,query,duration,split\na,1,2,x,9,val\n")
    with pytest.raises(CaemError, match=r"--split `split`.csv has no split .* Check `split`\.$"):
        caem_jax.score(truth, truth, split="test")
    message = caem("score", f"--annotations={truth}", f"--predictions={truth}", "--split=test", status=2).err
    assert re.search(r"--split `split`.csv has no split .* Check --split\.$", message)


def texts(node):
    """The strings of the code, without docstrings and patterns, and with the fields of f-strings as {}."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
    elif isinstance(node, ast.Constant):
        yield str(node.value)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        is_pattern = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "compile"
        for child in () if is_pattern else ast.iter_child_nodes(node):
            yield from texts(child)


def test_no_message_below_the_commands_spells_a_flag_but_in_a_whole_command():
    spelt = []
    for path in (ROOT / "caem_jax").rglob("*.py"):
        source = path.read_text()
        is_door = path.parent.name == "commands" or ('if __name__ == "__main__":' in source and "argparse" in source)
        if is_door or path.name == "main.py":
            continue
        found = (WHOLE_COMMANDS.sub("", text) for text in texts(ast.parse(source)))
        spelt += [f"{path.name}: {text}" for text in found if re.search(r"(?<![\w-])--[a-z{]", text)]
    assert spelt == []
