"""Whatever a user does to a tiny run, in any order, their files stay as they are and no number is wrong."""

import contextlib
import io
import json
import os
import pathlib
import shutil
import signal
import tempfile
from unittest import mock

import pytest
from helpers import TINY, contents, flags, own_data, predictions_of, read_json
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from caem_jax.main import main
from caem_jax.training import run as run_module

SETTINGS = TINY | {"caf.enabled": False, "train.epochs": 2}
DAMAGEABLE = [
    "model/weights.safetensors",
    "model/model.json",
    "assets/words.json",
    "log.jsonl",
    "config.json",
    "metrics.json",
]


def run(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main([str(word) for word in argv]), output.getvalue()


def machine_for(reference):
    scores = read_json(reference / "metrics.json")["splits"]["test"]

    class User(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.home = pathlib.Path(tempfile.mkdtemp(dir=reference.parent))
            self.data, self.run = own_data(self.home / "own"), shutil.copytree(reference, self.home / "run")
            self.files, self.is_edited, self.is_whole = contents(self.home / "own"), False, True

        def _train(self):
            return run("--config=custom:small", *flags(SETTINGS | self.data), f"--workdir={self.run}")[0]

        @precondition(lambda self: not self.is_edited)
        @rule()
        def start_afresh_and_stop(self):
            shutil.rmtree(self.run)
            with mock.patch.object(run_module, "validation_scores", wraps=run_module.validation_scores) as validate:
                validate.side_effect = lambda *_: os.kill(os.getpid(), signal.SIGTERM) or mock.DEFAULT
                assert self._train() == 75
            self.is_whole = True

        @rule()
        def train(self):
            status = self._train()
            assert status == (2 if self.is_edited else 0) or (status == 2 and not self.is_whole)
            assert status == 2 or predictions_of(self.run) == predictions_of(reference)

        @rule()
        def edit_the_labels_or_undo_it(self):
            old, new = ("sits  there", "sits") if self.is_edited else ("sits", "sits  there")
            first = json.loads((reference / "truth/train.jsonl").read_text().splitlines()[0])["vid"]
            table = self.data["data.annotations"]
            table.write_text(table.read_text().replace(f"{first},1,4,a person {old},", f"{first},1,4,a person {new},"))
            self.files, self.is_edited = contents(self.home / "own"), not self.is_edited

        @rule(name=st.sampled_from(DAMAGEABLE), is_lost=st.booleans())
        def damage_a_file(self, name, is_lost):
            if (path := self.run / name).exists():
                content, self.is_whole = path.read_bytes(), False
                path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
                if is_lost:
                    path.unlink()

        @rule(
            output=st.sampled_from(["exported", "own", "own/features.h5", "run/model"]),
            kind=st.sampled_from(["model", "npz"]),
        )
        def export(self, output, kind):
            target = self.home / (output + (".npz" if (output, kind) == ("exported", "npz") else ""))
            status, _ = run(
                "export", f"--model={self.run}", *flags(self.data), f"--format={kind}", f"--output={target}"
            )
            if output == "exported" and self.is_whole and (self.run / "metrics.json").exists():
                assert status == 0 and target.exists()
            assert status == 2 or (status == 0 and output == "exported")

        @rule(model=st.sampled_from(["run", "exported"]))
        def evaluate(self, model):
            status, output = run("evaluate", f"--model={self.home / model}", *flags(self.data), "--json")
            if model == "run" and self.is_whole and (self.run / "metrics.json").exists():
                assert status == 0
            assert status == 2 or json.loads(output)["splits"] == {"test": pytest.approx(scores)}

        @invariant()
        def the_users_files_are_unchanged(self):
            assert contents(self.home / "own") == self.files

    return User


@pytest.mark.slow
def test_any_order_of_commands(tmp_path):
    reference = tmp_path / "reference"
    assert run("--config=custom:small", *flags(SETTINGS | own_data(tmp_path / "own")), f"--workdir={reference}")[0] == 0
    user = machine_for(reference)()  # Chance alone need not export a whole run.
    user.train()
    user.export("exported", "model")
    user.teardown()
    run_state_machine_as_test(
        seed(0)(machine_for(reference)), settings=settings(max_examples=4, stateful_step_count=10)
    )
