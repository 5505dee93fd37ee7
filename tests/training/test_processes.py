"""Real processes on loopback: several devices and hosts, signals, kills and a full disk."""

import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import TINY, flags, logged_losses, predictions_of, read_json

from caem_jax.data import benchmarks
from caem_jax.main import main

pytestmark = pytest.mark.slow

# Twelve steps, with a kernel large enough to be sharded.
SETTINGS = TINY | {"model.feed_forward": 128, "train.keep_checkpoints": 0}
LONG = SETTINGS | {"train.epochs": 15, "caf.enabled": False}  # Sixty steps, with a save after every fourth.
PATIENCE = 600


def train_flags(folder, settings):
    """The demo's files as a user's own, which saves drawing the demo's report."""
    data = benchmarks.ensure_demo(settings["demo.videos"], 0.8)
    names = {
        "data.annotations": benchmarks.ANNOTATIONS,
        "data.features": benchmarks.FEATURES,
        "data.word_vectors": benchmarks.WORD_VECTORS,
    }
    return [
        "--config=custom:small",
        *flags(settings | {key: data / name for key, name in names.items()}),
        f"--workdir={folder}",
    ]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Starts a run, and returns its processes. Each has its messages in the file `log`."""
    started, logs = [], tmp_path_factory.mktemp("logs")

    def start_run(folder, settings=SETTINGS, processes=1, devices=1, more=()):
        command = [sys.executable, "-m", "caem_jax.main", *train_flags(folder, settings), *more]
        cluster = [f"--coordinator=127.0.0.1:{free_port()}", f"--num_processes={processes}"]
        for index in range(processes):
            with (log := logs / str(len(started))).open("w") as file:
                own = [*cluster, f"--process_id={index}"] if processes > 1 else []
                environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
                started.append(subprocess.Popen(command + own, env=environment, stdout=file, stderr=file))
            started[-1].log = log
        return started[-processes:]

    yield start_run
    for process in started:
        process.kill()


def finish(processes, status=0):
    for process in processes:
        assert process.wait(PATIENCE) == status, process.log.read_text()[-3000:]
    return processes[0].log.read_text()


def wait_until(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)


def under_way(folder):
    return lambda: (folder / "checkpoints" / "4").exists()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert main(train_flags(folder, SETTINGS)) == 0
    return folder


@pytest.fixture(scope="module")
def two_hosts(start, tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("two"), {"data.placement": "device", "train.shard_weights": True}
    log = finish(start(folder, SETTINGS | settings, processes=2, devices=2, more=["--seeds=1,0"]))
    assert "4 × cpu in 2 processes" in log
    return folder / "seed_0"


@pytest.fixture(scope="module")
def long_alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    assert main(train_flags(folder, LONG)) == 0
    return folder


def assert_same_run(run, reference):
    np.testing.assert_allclose(logged_losses(run), logged_losses(reference), atol=1e-4, rtol=0)
    scores, expected = (read_json(folder / "metrics.json")["splits"]["test_ood"] for folder in (run, reference))
    assert scores == pytest.approx(expected, abs=0.01)


def test_seeds_on_two_processes_equal_one_with_the_data_on_the_devices_and_sharded_weights(alone, two_hosts):
    assert_same_run(two_hosts, alone)
    stored = ocp.StandardCheckpointer().metadata(two_hosts / "checkpoints/12/arrays").item_metadata.tree
    assert any(array.storage.chunk_shape != array.shape for array in jax.tree.leaves(stored))


def back_to_step_4(run, copy):
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("metrics.json", "8", "12"))
    return copy


def test_one_devices_checkpoint_resumes_on_two_processes_with_the_data_on_the_hosts(start, alone, tmp_path):
    run = back_to_step_4(alone, tmp_path / "run")
    assert "Resuming from step 4" in finish(start(run, SETTINGS | {"data.placement": "host"}, processes=2, devices=2))
    assert read_json(run / "metrics.json")["placement"] == "host"
    assert_same_run(run, alone)


def test_a_sharded_checkpoint_resumes_on_one_device(caem, alone, two_hosts, tmp_path):
    run = back_to_step_4(two_hosts, tmp_path / "run")
    assert "Resuming from step 4" in caem(*train_flags(run, SETTINGS)).err
    assert_same_run(run, alone)


def test_a_sigterm_and_a_kill_during_a_save_change_nothing(caem, start, long_alone, tmp_path):
    def half_saved():
        return any(not path.name.isdigit() for path in (tmp_path / "checkpoints").iterdir())

    (process,) = start(tmp_path, LONG)
    wait_until(under_way(tmp_path), process)
    process.terminate()
    assert "Stopped and saved" in finish([process], status=75)

    (process,) = start(tmp_path, LONG)
    wait_until(half_saved, process)
    process.kill()
    finish([process], status=-signal.SIGKILL)
    assert half_saved()

    caem(*train_flags(tmp_path, LONG))
    assert predictions_of(tmp_path) == predictions_of(long_alone) and not half_saved()
    assert logged_losses(tmp_path) == logged_losses(long_alone)


def test_a_full_disk_loses_nothing(caem, start, long_alone, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would keep a cut file, and fail at every later import.
    run = shutil.copytree(long_alone, tmp_path / "run")
    for name in ("metrics.json", "log.jsonl"):
        (run / name).unlink()
    shutil.rmtree(run / "checkpoints" / "60")

    (process,) = start(run, LONG | {"train.keep_checkpoints": 1})
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))  # too little for a checkpoint
    log = finish([process], status=2)
    assert "Could not write a checkpoint" in log and "(File too large)" in log and "Traceback" not in log, log
    assert "Resuming from step 56" in caem(*train_flags(run, LONG)).err
    assert predictions_of(run) == predictions_of(long_alone)


LATE_PEER = """
import sys, time, jax, numpy as np
from caem_jax import devices
devices.join_cluster(sys.argv[1], 2, int(sys.argv[2]))
placement = devices.Placement(4)
time.sleep(40 * jax.process_index())
print("largest", jax.jit(lambda x: x.max())(devices.put(np.arange(4)[placement.share], placement.along(0))))
"""


def test_a_process_waits_for_one_that_compiles_for_longer():
    command = [sys.executable, "-c", LATE_PEER, f"127.0.0.1:{free_port()}"]
    options = {"env": os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, index], **options) for index in "01"]
    try:
        assert all("largest 3" in process.communicate(timeout=180)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()


STUCK_PEER = """
import sys, time, jax, numpy as np
from caem_jax import devices
devices.SECONDS_TO_STOP = 2
devices.configure_jax()
devices.join_cluster(sys.argv[1], 2, int(sys.argv[2]))
placement = devices.Placement(4)
rows = devices.put(np.arange(4)[placement.share], placement.along(0))
largest = jax.jit(lambda x: x.max()).lower(rows).compile()
print("joined", flush=True)
time.sleep(600 * jax.process_index())
print(largest(rows))
"""


def test_a_sigterm_ends_a_stuck_collective_and_hosts_keep_no_cache_of_their_own(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [sys.executable, "-c", STUCK_PEER, f"127.0.0.1:{free_port()}"]
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*command, index], **options) for index in "01"]
    try:
        for process in processes:
            assert any("joined" in line for line in process.stdout)
        time.sleep(1)
        for process in processes:
            process.terminate()
        for process in processes:
            assert "stopping without a save" in process.communicate(timeout=25)[0] and process.returncode == 75
    finally:
        for process in processes:
            process.kill()
    assert not list(tmp_path.iterdir())


def test_when_one_process_dies_the_other_ends(start, tmp_path):
    coordinator, other = start(tmp_path, LONG, processes=2)
    wait_until(under_way(tmp_path), coordinator)
    other.kill()
    assert coordinator.wait(90) != 0
