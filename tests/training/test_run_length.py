"""Short runs and longer runs, when they save, what they compile ahead, and what they log."""

import gzip
import itertools
import logging
import os
import shutil
import struct
import threading
import types

import pytest
from helpers import TINY, contents, logged_losses, own_data, predictions_of, read_lines, tiny_config
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData

import caem_jax
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training import loop
from caem_jax.training import run as run_module
from caem_jax.training.compiling import compile_soon, compiling_cancelled_on_interrupt

CONSTANT = {"train.schedule": "constant", "train.warmup_epochs": 0}


def val_steps(run):
    return [row["step"] for row in read_lines(run / "log.jsonl") if row["split"] == "val"]


def test_max_steps_keeps_the_schedule_and_its_score_is_forgotten_when_the_run_goes_on(tiny_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        scores = itertools.chain([1.0], itertools.repeat(99.0))
        patch.setattr(run_module, "validation_scores", lambda *_: {"mIoU": next(scores)})
        short = caem_jax.train(tiny_config("", {"train.max_steps": 6}), tmp_path, profile=2)
        assert (short.metrics["selection"]["step"], short.metrics["selection"]["epochs_trained"]) == (6, 1.5)
        assert logged_losses(tmp_path) == logged_losses(tiny_run)[:6] and val_steps(tmp_path) == [4, 6]
        (tmp_path / "metrics.json").unlink()  # as after a kill while it was being scored
        assert caem_jax.train(tiny_config("", {"train.max_steps": 6}), tmp_path).predictions == short.predictions
        assert val_steps(tmp_path) == [4, 6]
    (trace,) = tmp_path.glob("tensorboard/plugins/profile/*/*.trace.json.gz")
    assert gzip.decompress(trace.read_bytes()).count(b'"step_num"') == 2
    whole = caem_jax.train(tiny_config(), tmp_path)
    assert logged_losses(tmp_path) == logged_losses(tiny_run) and val_steps(tmp_path) == [4, 8, 12]
    assert whole.metrics["selection"]["score"] < 99 and whole.metrics["selection"]["step"] in (8, 12)


@pytest.mark.slow
def test_one_epoch_and_then_two_are_two_at_once(tmp_path):
    for folder, epochs in (("at_once", 2), ("extended", 1), ("extended", 2)):
        caem_jax.train(tiny_config("", CONSTANT | {"train.epochs": epochs}), tmp_path / folder)
    assert predictions_of(tmp_path / "extended") == predictions_of(tmp_path / "at_once")
    assert logged_losses(tmp_path / "extended") == logged_losses(tmp_path / "at_once")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"train.epochs": 4}, "learning rate so far"),
        ({"train.max_steps": 5}, "taken 12"),
        ({"train.epochs": 9}, "gone"),
    ],
)
def test_a_length_that_would_change_the_past_is_refused(tiny_run, tmp_path, change, reason):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    if reason == "gone":
        shutil.rmtree(run / "checkpoints")
    before = contents(run)
    with pytest.raises(caem_jax.CaemError, match=f"{reason}.*train.init_from={run}"):
        caem_jax.train(tiny_config("", change), run)
    assert contents(run) == before


def test_an_epoch_is_saved_only_once_enough_time_has_passed(tiny_run, tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(loop, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    config = tiny_config("", {"train.checkpoint_seconds": 60})

    def tick(row):
        now[0] = 10 * row.step
        if row.step == 10 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            raise InterruptedError

    with pytest.raises(InterruptedError):
        caem_jax.train(config, tmp_path / "run", callbacks=[tick])
    assert RunFolder(tmp_path / "run").steps() == [8]
    caem_jax.train(config, tmp_path / "run", callbacks=[tick])
    assert RunFolder(tmp_path / "run").steps() == [8, 12] and predictions_of(tmp_path / "run") == predictions_of(
        tiny_run
    )


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["device", "host"])
def test_no_length_and_no_validation_compiles_after_the_first_step(tmp_path, placement, caplog):
    data = own_data(tmp_path, videos=40)
    rows = (f"v{n},1,4,{'a person sits ' * (1 + 4 * (n % 2))},10\n" for n in range(40) for _ in range(2))
    data["data.annotations"].write_text("video,start,end,query,duration\n" + "".join(rows))
    changes = {"data.placement": placement, "train.epochs": 1, "model.hidden": 8, "caf.enabled": False}
    compiled = {}

    def note(row):
        compiled[row.split, row.step] = [r.getMessage() for r in caplog.records if "XLA compilation" in r.getMessage()]

    caplog.set_level(logging.DEBUG, "jax._src.dispatch")
    caem_jax.train(caem_jax.load_config("custom:small", TINY | data | changes), tmp_path / "run", callbacks=[note])
    before, *_, after = compiled.values()
    assert sum("jit(_step)" in message for message in before) == 2 and list(compiled)[-1][0] == "val"
    assert not [message for message in after[len(before) :] if "copy" not in message and "<lambda>" not in message]


def test_an_interrupt_drops_the_programs_that_still_wait():
    may_end = threading.Event()
    slow = types.SimpleNamespace(compile=may_end.wait)
    with pytest.raises(KeyboardInterrupt), compiling_cancelled_on_interrupt():
        waiting = [compile_soon(slow) for _ in range(os.cpu_count() + 1)]
        raise KeyboardInterrupt
    may_end.set()
    assert waiting[-1].cancelled() and compile_soon(slow).result()


def events_of(run):
    for path in sorted(run.glob("tensorboard/events.*")):
        content = path.read_bytes()
        while content:
            (size,) = struct.unpack("<Q", content[:8])
            yield from Event.FromString(content[12 : 12 + size]).summary.value
            content = content[16 + size :]


def test_the_log_and_tensorboard_have_the_pace_each_branch_and_the_tests(tiny_run):
    row = read_lines(tiny_run / "log.jsonl")[1]
    assert row["examples_per_second"] > 0 and 0 <= row["input_wait_share"] <= 1
    assert row["score/factual"] + row["score/counterfactual"] == pytest.approx(row["score"])
    assert row["score/factual"] != row["score/counterfactual"] and "consistency/factual" not in row
    values = {value.tag: value for value in events_of(tiny_run)}
    given = HParamsPluginData.FromString(values["_hparams_/session_start_info"].metadata.plugin_data.content)
    assert given.session_start_info.hparams["model.hidden"].number_value == 16 and "train/word/factual" in values
    expected = RunFolder(tiny_run).metrics()["splits"]["test_ood"]["R@1,IoU=0.5"]
    assert values["test_ood/R_at_1_IoU_0.5"].simple_value == pytest.approx(expected)
