"""Trains a sweep's runs: one after another, or each setting's seeds together."""

import logging
from collections.abc import Sequence

from caem_jax import devices, files
from caem_jax.errors import Diverged, DoesNotFit
from caem_jax.experiments.sweep import PlannedRun
from caem_jax.training.job import NO_HOOKS, Hooks
from caem_jax.training.run import train_and_evaluate, train_together

logger = logging.getLogger(__name__)


def train_runs(runs: Sequence[PlannedRun], together: bool | None = None, hooks: Hooks = NO_HOOKS) -> None:
    """By default seeds train together on an accelerator, which one run cannot fill. A CPU gains little from it."""
    if together is None:
        together = devices.memory_limit() is not None
    groups: dict[files.Path, list[PlannedRun]] = {}
    for run in runs:
        groups.setdefault(run.folder.parent if together else run.folder, []).append(run)
    for number, (folder, group) in enumerate(groups.items(), 1):
        logger.info("%s %d of %d: %s", "Setting" if together else "Run", number, len(groups), folder)
        if len(group) == 1:
            train_and_evaluate(group[0].config, group[0].folder, hooks)
        else:
            _train_setting(group, hooks)


def _train_setting(runs: Sequence[PlannedRun], hooks: Hooks) -> None:
    try:
        outcomes = train_together(runs[0].config, {run.config.seed: run.folder for run in runs}, hooks=hooks)
    except DoesNotFit:
        logger.info("These seeds do not fit on a device together, so they train one after another.")
        for run in runs:
            train_and_evaluate(run.config, run.folder, hooks)
        return
    if failures := [str(outcome) for outcome in outcomes.values() if isinstance(outcome, Diverged)]:
        raise Diverged("\n".join(failures))
