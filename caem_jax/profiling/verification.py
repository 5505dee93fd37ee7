"""Checks that this machine computes, learns and resumes as it should. All data is made up."""

import contextlib
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from caem_jax import files, metrics
from caem_jax.config import loading
from caem_jax.errors import Diverged, Stopped
from caem_jax.models.build import ModelSettings
from caem_jax.profiling import recorded
from caem_jax.profiling.benchmark import run_benchmark
from caem_jax.profiling.workload import usual_sizes
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training.run import train_and_evaluate

OUTPUT_TOLERANCE = 1e-4
POOLING_TOLERANCE = 1e-5
LEAST_RECALL = 80
RESUMED_LOSS_TOLERANCE = 0.01

_SMALL_NETWORK = {"model.layers": 1, "model.hidden": 32, "model.clips": 8, "caf.enabled": False}
_SMALL_DEMO = _SMALL_NETWORK | {"model.query_gate": True, "train.epochs": 3, "train.learning_rate": 8e-3}


class Check(NamedTuple):
    name: str
    passed: bool
    found: str


def run_checks(small: bool = False) -> Iterator[Check]:
    """With `small`, one network and one encoder are compared, and the demo is cut down."""
    count = 1 if small else None
    for network in recorded.NETWORKS[:count]:
        error = recorded.pooling_error(network)
        yield Check(f"{network} pools as the host does", error <= POOLING_TOLERANCE, f"largest error {error:.1e}")
    for name in (*recorded.NETWORKS[:count], *recorded.ENCODERS[:count]):
        error = recorded.output_error(name)
        yield Check(f"{name} gives the recorded outputs", error <= OUTPUT_TOLERANCE, f"largest error {error:.1e}")
    config = loading.load_config("demo", {"data.placement": "device"} | (_SMALL_DEMO if small else {}))
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: RunFolder(files.Path(folder) / name) for name in ("float32", "bfloat16", "stopped")}
        for dtype in ("float32", "bfloat16"):
            yield _learns(loading.with_overrides(config, {"model.dtype": dtype}), runs[dtype])
        if runs["float32"].finished:
            yield _resumes(config, runs["stopped"], runs["float32"])


def _learns(config: ConfigDict, run: RunFolder) -> Check:
    name = f"the demo learns in {ModelSettings.of(config).dtype}"
    try:
        scores = train_and_evaluate(config, run.path)["splits"]["test_ood"]
    except Diverged:
        return Check(name, False, "the loss was not finite")
    recall = scores[metrics.HEADLINE]
    return Check(name, recall >= LEAST_RECALL, f"R@1 at IoU 0.5 is {recall:.1f} on {scores['n']} test_ood queries")


@contextlib.contextmanager
def _stopped_after_a_checkpoint(run: RunFolder) -> Iterator[None]:
    ended, usual = threading.Event(), signal.getsignal(signal.SIGTERM)

    def watch() -> None:
        while not ended.wait(0.01):
            # Only while the loop handles the signal.
            if signal.getsignal(signal.SIGTERM) != usual and any(run.checkpoints.glob("*")):
                os.kill(os.getpid(), signal.SIGTERM)
                return

    threading.Thread(target=watch).start()
    try:
        yield
    finally:
        ended.set()


def _resumes(config: ConfigDict, run: RunFolder, left_alone: RunFolder) -> Check:
    name = "a stopped run resumes"
    with contextlib.suppress(Stopped), _stopped_after_a_checkpoint(run):
        train_and_evaluate(config, run.path)
    if run.finished:
        return Check(name, False, "SIGTERM did not stop it")
    stopped_at = run.steps()[-1]
    train_and_evaluate(config, run.path)
    if run.predictions("test_ood").read_bytes() == left_alone.predictions("test_ood").read_bytes():
        return Check(name, True, f"from step {stopped_at}, with identical predictions")
    resumed, straight = (
        next(row["loss"] for row in each.log() if row["split"] == "train" and row["step"] > stopped_at)
        for each in (run, left_alone)
    )
    # A GPU may add in another order each time, so that two runs drift apart even without a stop.
    passed = jax.default_backend() == "gpu" and abs(resumed - straight) <= RESUMED_LOSS_TOLERANCE * straight
    return Check(
        name, passed, f"predictions differ; the loss after step {stopped_at} is {resumed:.4f}, not {straight:.4f}"
    )


def run_benchmarks(small: bool = False) -> Iterator[dict[str, Any]]:
    """Both placements, bfloat16 and several seeds, with the paper's network, or on a CPU with its small variant."""
    spec = "charades_cd:small" if small or jax.default_backend() == "cpu" else "charades_cd"
    settings = [("host", "float32", 1), ("device", "float32", 1), ("device", "float32", 2 if small else 8)]
    for placement, dtype, seeds in settings if small else [*settings, ("device", "bfloat16", 1)]:
        changes = {"data.placement": placement, "model.dtype": dtype} | (_SMALL_NETWORK if small else {})
        config = loading.load_config(spec, changes)
        yield run_benchmark(config, usual_sizes(config) | ({"feature_width": 64} if small else {}), 5, seeds)
