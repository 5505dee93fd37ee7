"""The main job: check and prepare the data, train or resume, and score the chosen weights."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

from caem_jax import devices, files
from caem_jax.config import loading, schema
from caem_jax.config.flat import flatten
from caem_jax.config.keys import RunSettings
from caem_jax.data import check, sources
from caem_jax.errors import CaemError, Diverged
from caem_jax.storage import outputs
from caem_jax.storage.checkpoints import wait_for_all_processes
from caem_jax.storage.run_folder import RunFolder
from caem_jax.storage.seeds_folder import SEEDS, SeedsFolder
from caem_jax.training.contract import require_shapes
from caem_jax.training.data import TrainingData
from caem_jax.training.job import NO_HOOKS, Hooks, Job, Outcome, Run, starting_point
from caem_jax.training.step import placement_of

logger = logging.getLogger(__name__)


def train_and_evaluate(config: ConfigDict, workdir: files.PathLike, hooks: Hooks = NO_HOOKS) -> dict[str, Any]:
    """Returns the content of the run's metrics.json. Called again, it resumes; a finished run is only read."""
    SeedsFolder(workdir).refuse_a_single_run()
    (outcome,) = train_together(config, {RunSettings.of(config).seed: workdir}, hooks=hooks).values()
    if isinstance(outcome, Diverged):
        raise outcome
    return outcome


def train_seeds(
    config: ConfigDict, seeds: Sequence[int], workdir: files.PathLike, hooks: Hooks = NO_HOOKS
) -> dict[int, Outcome]:
    """Trains the seeds together, into the run folders `workdir`/seed_N. One that diverges gives its error."""
    parent = SeedsFolder(workdir)
    return train_together(config, parent.run_folders(seeds), parent, hooks)


def train_together(
    config: ConfigDict,
    folders: dict[int, files.PathLike],
    parent: SeedsFolder | None = None,
    hooks: Hooks = NO_HOOKS,
) -> dict[int, Outcome]:
    """As `train_seeds`, with any run folder for each seed."""
    config = loading.with_absolute_paths(loading.with_parts_loaded(config))
    if parent:
        outputs.claim(parent.path, SEEDS, overwrite=hooks.overwrite)
    for path in folders.values():
        outputs.claim(path, outputs.RUN, sources.input_paths(config), hooks.overwrite)
        config = RunFolder(path).with_its_former_values(config)
    runs = [Run(loading.with_overrides(config, {"seed": seed}), RunFolder(path)) for seed, path in folders.items()]
    for run in runs:
        run.folder.refuse_another_run(run.config)
    placement = placement_of(config)
    with contextlib.ExitStack() as stack:
        with first_process_first("prepare"):
            data = TrainingData.load(config)
            stack.enter_context(data.corpus.features)
            if schema.named_classes(flatten(config.to_dict())):
                require_shapes(config, data.sizes)
            origin, fingerprints = starting_point(runs, data.sizes), data.fingerprints()
            for run in runs:
                if devices.is_first_process():
                    stack.enter_context(run.folder.lock())
                run.folder.refuse_another_run(run.config, fingerprints)
            outcomes: dict[int, Outcome] = {run.seed: run.folder.metrics() for run in runs if _is_done(run.folder)}
            if unfinished := [run for run in runs if run.seed not in outcomes]:
                report = check.check_corpus(data.corpus, data.vocabulary)
                logger.info("%s", check.describe_check(report))
                batches = data.open()[1]
        if unfinished:
            job = Job(data, batches, unfinished, placement, origin)
            if devices.is_first_process():
                if parent:
                    parent.mark()
                job.begin_folders(report)
            wait_for_all_processes("folders")
            outcomes |= job.fit_and_score(hooks)
    return {seed: outcomes[seed] for seed in folders}


def _is_done(folder: RunFolder) -> bool:
    if not outputs.RUN.wrote(folder.path) or not folder.finished:
        return False
    if folder.config_file.exists() and folder.has_a_whole_model():
        logger.info("The run in %s has already finished.", folder.path)
        return True
    if not folder.steps():
        raise CaemError(
            f"The run in {folder.path} has finished, but its model is gone or damaged, and so are its checkpoints. "
            "Restore them from a copy, or train again in a new --workdir."
        )
    logger.warning("The finished run in %s is not whole. It is rebuilt from its checkpoint.", folder.path)
    return False


@contextlib.contextmanager
def first_process_first(name: str) -> Iterator[None]:
    """The others wait, and then find the first one's work done."""
    if not devices.is_first_process():
        wait_for_all_processes(name)
    yield
    if devices.is_first_process():
        wait_for_all_processes(name)
