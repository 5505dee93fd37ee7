"""A run knows its code."""

import json
import shutil
import subprocess

import pytest
from helpers import ROOT, TINY, flags, read_json

from caem_jax import __version__
from caem_jax.config.settings import Settings
from caem_jax.evaluation.report.runs import label_among, load_runs
from caem_jax.storage import source_code
from caem_jax.storage.model_folder import read_saved_model

SOURCE = 'def fuse(a, b=0):\n    """Equation 2."""\n    return a + 0.6 * b, f"{a:>{b}} {b!r}", None, ""\n'


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Stands for an edited checkout."""
    monkeypatch.setattr(source_code, "PACKAGE", tmp_path / "checkout" / "caem_jax")
    for name in ("_network", "_commit"):
        monkeypatch.setattr(source_code, name, getattr(source_code, name).__wrapped__)
    return source_code.PACKAGE


@pytest.fixture
def run(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr("caem_jax.commands.training._show_off_the_demo", lambda *_: None)
    return shutil.copytree(tiny_run, tmp_path / "run")


def test_the_fingerprint_follows_the_code_alone(write):
    def of(source):
        return source_code.fingerprint([write("a.py", source)])

    assert of(SOURCE) == "8430a443cdbdf13b"  # on Python 3.11, 3.12 and 3.13
    assert of('"""A module."""\n# A comment\n' + SOURCE.replace("Equation 2", "Other").replace("0.6", "(.60)")) == of(
        SOURCE
    )
    edits = {"0.6": "0.7", "a +": "a -", "b=0": "b=False", "None": "0", ":>": ":<", 'None, ""': 'None, " "'}
    assert len({of(SOURCE), *(of(SOURCE.replace(old, new)) for old, new in edits.items())}) == 1 + len(edits)


def test_it_covers_the_paper_and_the_models(package, write):
    found = []
    for name in ("paper/tca.py", "backbones/curves.py", "web/routes.py"):
        write(package / name, SOURCE)
        found.append(source_code.record(Settings.defaults())["fingerprint"])
    assert found[0] != found[1] == found[2]


def test_the_commit_is_that_of_a_checkout_or_of_an_install_from_git(package, write):
    write(package.parent / "caem_jax-1.dist-info/METADATA", "Name: caem-jax\n")
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@t", "-C"]

    def commit_in(folder):
        subprocess.run([*git, folder, "init", "--quiet"], check=True)
        subprocess.run([*git, folder, "commit", "--allow-empty", "--no-gpg-sign", "-qm", folder.name], check=True)
        return subprocess.check_output([*git, folder, "rev-parse", "HEAD"], text=True).strip()

    commit_in(package.parent.parent)  # The user's own repository, with the environment inside it.
    assert source_code.record(Settings.defaults())["commit"] is None
    write(package.parent / "caem_jax-1.dist-info/direct_url.json", json.dumps({"vcs_info": {"commit_id": "abc"}}))
    assert source_code.record(Settings.defaults())["commit"] == "abc"
    assert commit_in(package.parent) == source_code.record(Settings.defaults())["commit"]


def test_a_run_and_its_model_record_their_code(tiny_run):
    (code,) = read_json(tiny_run / "config.json")["code"]
    sources = [*ROOT.glob("caem_jax/paper/**/*.py"), *ROOT.glob("caem_jax/backbones/**/*.py")]
    assert (code["version"], code["fingerprint"]) == (__version__, source_code.fingerprint(sources))
    assert read_saved_model(tiny_run).origin["code"] == [code] and read_saved_model(tiny_run).notes_on_code() == []


@pytest.mark.parametrize("is_upgrade", [False, True])
def test_commands_tell_of_other_code_but_not_of_an_upgrade(caem, run, package, monkeypatch, tmp_path, is_upgrade):
    if is_upgrade:
        monkeypatch.setattr(source_code, "__version__", "9.0")
    said = [
        caem("--config=demo", *flags(TINY), f"--workdir={run}").err,
        caem("export", f"--model={run}", f"--output={tmp_path / 'model'}").err,
        " ".join(load_runs([run])[1]),
        *caem("evaluate", f"--model={tmp_path / 'model'}", "--split=val"),
    ]
    assert [text.count("was trained with other code") for text in said] == [not is_upgrade] * 5


def test_a_run_that_goes_on_with_other_code_records_both_and_is_no_seed_of_the_old(caem, tiny_run, run, package):
    (run / "metrics.json").unlink()
    shutil.rmtree(run / "checkpoints" / "12")
    messages = caem("--config=demo", *flags(TINY), f"--workdir={run}").err
    count = sum(array.size for array in read_saved_model(run).weights.values())
    assert "It goes on with the new code" in messages and f"It has {count:,} parameters" in messages
    old, new = (code["fingerprint"][:6] for code in read_json(run / "config.json")["code"])
    runs = [seeds[0] for seeds in load_runs([tiny_run, run])[0]]
    assert [label_among(each, runs) for each in runs] == [f"demo, network {each}" for each in (old, new)]
