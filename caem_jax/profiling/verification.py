"""Checks that this machine computes, learns and resumes as it should. All data is made up."""

import contextlib
import logging
import signal
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from caem_jax import devices, files, metrics
from caem_jax.config.loading import read_settings
from caem_jax.config.settings import Settings
from caem_jax.errors import Diverged, Stopped
from caem_jax.profiling import recorded
from caem_jax.profiling.benchmark import run_benchmark
from caem_jax.profiling.workload import usual_sizes
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training.logs import Callback, LogRow
from caem_jax.training.run import RunOptions, train_runs

logger = logging.getLogger(__name__)

OUTPUT_TOLERANCE = 1e-4
POOLING_TOLERANCE = 1e-5
LEAST_RECALL = 80
RESUMED_LOSS_TOLERANCE = 0.01

_SMALL_NETWORK = {"model.layers": 1, "model.hidden": 32, "model.clips": 8, "caf.enabled": False}
_SMALL_DEMO = _SMALL_NETWORK | {"model.query_gate": True, "train.epochs": 3, "train.learning_rate": 8e-3}


class Check(NamedTuple):
    """The outcome of one check of this machine."""

    name: str
    passed: bool
    found: str


def verify(small: bool = False) -> dict[str, Any]:
    """Checks that this machine's devices compute, learn and resume, and times them. Call it on the main thread.

    Args:
        small: Checks one network and one encoder, and shrinks the demo and the benchmarks.

    Example:
        assert all(check["passed"] for check in caem_jax.verify(small=True)["checks"])
    """
    devices.warn_of_idle_gpu()
    checks = []
    for check in run_checks(small):
        logger.info("%s: %s (%s)", "Passed" if check.passed else "FAILED", check.name, check.found)
        checks.append(check._asdict())
    return {
        "devices": devices.describe_devices(),
        "jax": jax.__version__,
        "small": small,
        "checks": checks,
        "benchmarks": list(run_benchmarks(small)),
    }


def run_checks(small: bool = False) -> Iterator[Check]:
    """With `small`, one network and one encoder are compared, and the demo is cut down."""
    count = 1 if small else None
    for network in recorded.NETWORKS[:count]:
        error = recorded.pooling_error(network)
        yield Check(f"{network} pools as the host does", error <= POOLING_TOLERANCE, f"largest error {error:.1e}")
    for name in (*recorded.NETWORKS[:count], *recorded.ENCODERS[:count]):
        error = recorded.output_error(name)
        yield Check(f"{name} gives the recorded outputs", error <= OUTPUT_TOLERANCE, f"largest error {error:.1e}")
    usual = {"data.placement": "device", "train.checkpoint_seconds": 0}
    settings = read_settings("demo", usual | (_SMALL_DEMO if small else {}))
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: RunFolder(files.Path(folder) / name) for name in ("float32", "bfloat16", "stopped")}
        for dtype in ("float32", "bfloat16"):
            yield _learns(settings.changed({"model.dtype": dtype}), runs[dtype])
        if runs["float32"].finished:
            yield _resumes(settings, runs["stopped"], runs["float32"])


def _train(settings: Settings, run: RunFolder, *callbacks: Callback) -> None:
    train_runs(settings, {settings.seed: run.path}, RunOptions(callbacks, save_on_signal=True))


def _learns(settings: Settings, run: RunFolder) -> Check:
    name = f"the demo learns in {settings.model.dtype}"
    try:
        _train(settings, run)
    except Diverged:
        return Check(name, False, "the loss was not finite")
    scores = run.metrics()["splits"]["test_ood"]
    recall = scores[metrics.HEADLINE]
    return Check(name, recall >= LEAST_RECALL, f"R@1 at IoU 0.5 is {recall:.1f} on {scores['n']} test_ood queries")


def _resumes(settings: Settings, run: RunFolder, left_alone: RunFolder) -> Check:
    name = "a stopped run resumes"
    usual = signal.getsignal(signal.SIGTERM)

    def stop_after_an_epoch(row: LogRow) -> None:
        if row.split == "val" and signal.getsignal(signal.SIGTERM) != usual:  # Only if the loop handles the signal.
            signal.raise_signal(signal.SIGTERM)

    with contextlib.suppress(Stopped):
        _train(settings, run, stop_after_an_epoch)
    if run.finished:
        return Check(name, False, "SIGTERM did not stop it")
    stopped_at = run.steps()[-1]
    _train(settings, run)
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
    cases = [("host", "float32", 1), ("device", "float32", 1), ("device", "float32", 2 if small else 8)]
    for placement, dtype, seeds in cases if small else [*cases, ("device", "bfloat16", 1)]:
        changes = {"data.placement": placement, "model.dtype": dtype} | (_SMALL_NETWORK if small else {})
        settings = read_settings(spec, changes)
        yield run_benchmark(settings, usual_sizes(settings) | ({"feature_width": 64} if small else {}), 5, seeds)
