"""How the command line's process treats signals and a GPU's memory."""

import gc
import json
import shutil
import signal
import time

import pytest
from helpers import TINY, flags


def lost_in_the_collector(number):
    def callback(*_):
        gc.callbacks.remove(callback)
        signal.raise_signal(number)

    gc.callbacks.append(callback)
    gc.collect()
    time.sleep(10)


def turned_into_another_error(number):
    try:
        signal.raise_signal(number)
    except BaseException:
        raise ImportError("initialization failed") from None


@pytest.mark.parametrize("fate", [lost_in_the_collector, turned_into_another_error])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 75)])
def test_a_signal_during_an_import_ends_the_command_quietly(caem, monkeypatch, fate, number, status):
    monkeypatch.setattr("caem_jax.check", lambda config: fate(number))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # CI may run as a background job.
    try:
        assert len(caem("check", "--config=demo", status=status).err.splitlines()) == 1
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("blank_figures")
def test_only_training_takes_a_gpus_memory_ahead(caem, tiny_run, tmp_path, monkeypatch):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as gpu_options

    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    caem("train", "--config=demo", *flags(TINY), f"--workdir={shutil.copytree(tiny_run, tmp_path / 'run')}")
    assert "preallocate" not in gpu_options()
    caem("export", f"--model={tiny_run}", f"--output={tmp_path / 'model'}")
    assert gpu_options()["preallocate"] is False


@pytest.mark.slow
def test_the_aligned_recipe_can_be_benchmarked(caem):
    config = ["--config=charades_cd:small,aligned", *flags(TINY)]
    output = caem("benchmark", *config, "--feature_width=16", "--repeats=1", "--json")
    assert json.loads(output.out)["train_examples_per_second"] > 0
