import jax
import numpy as np
import pytest
from helpers import tiny_config

from caem_jax.training import devices, traces
from caem_jax.training.step import Trainer
from caem_jax.training.workload import made_up_batches


@pytest.fixture
def traced():
    return []


@pytest.fixture
def run(tmp_path, traced):
    """Runs a step as a new process would."""

    def run_step(factor, state=(1.0, 2.0), folder=tmp_path):
        def step(state, batch):
            traced.append(factor)
            return {"w": state["w"] * factor + batch}, {"loss": state["w"].sum()}

        state, report = jax.jit(traces.kept(step, folder, factor))({"w": np.float32(state)}, np.float32(1))
        return state["w"].tolist(), float(report["loss"])

    return run_step


def test_a_step_is_traced_again_only_when_something_differs(run, traced, monkeypatch):
    assert run(2) == run(2) == ([3, 5], 3) and len(traced) == 1
    assert run(3) == ([4, 7], 3) and run(2, [5]) == ([11], 5) and len(traced) == 3
    with jax.default_matmul_precision("highest"):
        assert run(2) == ([3, 5], 3) and len(traced) == 4
    monkeypatch.setattr(traces, "_CODE", "edited")
    assert run(2) == ([3, 5], 3) and len(traced) == 5


def test_a_damaged_or_unwritable_cache_only_costs_a_trace(run, traced, tmp_path):
    run(2)
    (stored,) = tmp_path.iterdir()
    stored.write_bytes(stored.read_bytes()[:-20])
    assert run(2) == run(2) == ([3, 5], 3) and len(traced) == 2
    assert run(2, folder=stored / "under_a_file") == ([3, 5], 3)


def test_a_kept_step_trains_as_a_fresh_one(monkeypatch):
    config, placement = tiny_config("", {"caf.enabled": False}), devices.Placement(8)
    sizes, batches = made_up_batches(config, feature_width=8, words=4, rows=8, word_classes=10)
    assert traces.folder_for(jax.devices()) is None
    monkeypatch.setenv("CAEM_KEEP_TRACES", "1")
    trainer, batch = Trainer(config, sizes, 4, placement), devices.put(batches.batch(0), placement.batch)
    assert trainer.step is not trainer.fresh_step
    kept, fresh = (jax.device_get(step(trainer.init(0), batch)) for step in (trainer.step, trainer.fresh_step))
    jax.tree.map(np.testing.assert_array_equal, kept, fresh)
