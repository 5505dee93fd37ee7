"""The main job: check and prepare the data, train or resume, and score the chosen weights.

From here the way leads through `loop.fit` to `step.SeedGroup.step`.
"""

import concurrent.futures
import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from caem_jax import devices, files
from caem_jax.backbones.build import Params, build_model, param_shapes
from caem_jax.batch import Sizes
from caem_jax.config.departures import describe_departures
from caem_jax.config.settings import Settings
from caem_jax.data import check, positions
from caem_jax.data.batches import TrainBatches
from caem_jax.data.feeds import lengths_met
from caem_jax.errors import Diverged
from caem_jax.evaluation.evaluator import Evaluator, validation_scores
from caem_jax.files import wait_for_all_processes
from caem_jax.inference.windows import Windowing
from caem_jax.storage.run_folder import SeedsFolder
from caem_jax.training.compiling import compile_soon, compiling_cancelled_on_interrupt
from caem_jax.training.contract import require_shapes
from caem_jax.training.data import TrainingData, choose_feed
from caem_jax.training.fine_tuning import InitialWeights, initial_weights
from caem_jax.training.logs import Callback
from caem_jax.training.loop import fit
from caem_jax.training.records import Run, claim_runs
from caem_jax.training.seed import SeedRun
from caem_jax.training.step import SeedGroup, Trainer, placement_of

logger = logging.getLogger(__name__)


class Hooks(NamedTuple):
    callbacks: Sequence[Callback] = ()
    save_on_signal: bool = False  # whether SIGTERM and Ctrl-C save before they stop
    overwrite: bool = False  # whether a stranger's files in a run folder may be replaced
    profile: int = 0  # how many steps to trace


def train_runs(
    settings: Settings, folders: Mapping[int, files.PathLike], hooks: Hooks, parent: SeedsFolder | None = None
) -> dict[int, dict[str, Any]]:
    """Trains the seeds together, each into its folder, and returns the content of each one's metrics.json.

    Called again, it resumes, and a finished run is only read. A seed that diverges raises once the others are done.
    """
    runs = claim_runs(settings, folders, parent, hooks.overwrite)
    settings = runs[0].settings
    placement = placement_of(settings)
    with contextlib.ExitStack() as stack:
        with _first_process_first():
            data = TrainingData(settings)
            stack.enter_context(data.corpus.features)
            if settings.own_classes():
                require_shapes(settings, data.sizes)
            # Once every run has a checkpoint, the folder that they started from is no longer needed.
            initial = None if all(run.folder.steps() for run in runs) else initial_weights(settings, data.sizes)
            for run in runs:
                run.folder.refuse_another_run(run.settings, data.fingerprints)
                run.require_same_past(settings.batches.steps_per_epoch(len(data.corpus.splits["train"])))
            for run in runs:
                if devices.is_first_process():
                    stack.enter_context(run.folder.lock())
                # Again, since another process may have begun a run here until now.
                run.folder.refuse_another_run(run.settings, data.fingerprints)
            metrics = {run.settings.seed: run.folder.metrics() for run in runs if run.is_done()}
            unfinished = [run for run in runs if run.settings.seed not in metrics]
            if not unfinished:
                if hooks.profile:
                    logger.warning("No step is left to profile. Train in a new folder for that.")
                return metrics
            _announce(unfinished, data.sizes)
            report = check.check_corpus(data.corpus, data.text)
            logger.info("%s", check.describe_check(report))
            batches = data.batches()
        with compiling_cancelled_on_interrupt():
            outcomes = _train(unfinished, data, batches, placement, initial, report, parent, hooks)
    wait_for_all_processes("results")
    metrics |= {seed: outcome for seed, outcome in outcomes.items() if not isinstance(outcome, Diverged)}
    metrics = {seed: metrics[seed] for seed in folders if seed in metrics}
    if failures := [str(outcome) for outcome in outcomes.values() if isinstance(outcome, Diverged)]:
        raise Diverged("\n".join(failures), finished=list(metrics.values()))
    return metrics


def _announce(runs: Sequence[Run], sizes: Sizes) -> None:
    settings = runs[0].settings
    where = ", ".join(str(run.folder.path) for run in runs)
    logger.info("Training %s on %s, in %s", settings.name, devices.describe_devices(), where)
    shapes = param_shapes(build_model(settings.model, sizes), sizes)
    count = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    logger.info("It has %s parameters. %s\n", f"{count:,}", describe_departures(settings))


def _train(
    runs: Sequence[Run],
    data: TrainingData,
    batches: TrainBatches,
    placement: devices.Placement,
    initial: InitialWeights | None,
    report: dict[str, Any],
    parent: SeedsFolder | None,
    hooks: Hooks,
) -> dict[int, dict[str, Any] | Diverged]:
    settings = runs[0].settings
    devices.warn_of_idle_gpu()

    trainer = Trainer(settings, data.sizes, batches.steps_per_epoch, placement)
    precision = "Precision: {dtype} values, with products in {products} (model.precision={setting})."
    logger.info(precision.format(**trainer.precision))
    longest = data.corpus.describe_features()["longest_video"]
    windowing = Windowing(batches.store.sampling, settings.data.center, data.sizes.footage, longest)
    evaluator = Evaluator(settings, trainer.model, windowing, data.corpus, data.text, placement)
    val = data.corpus.splits["val"]
    batches_by_seed = [batches.with_seed(run.settings.seed) for run in runs]
    group = SeedGroup(trainer, batches_by_seed, settings.train.log_every)
    steps = range(
        min(max(run.folder.steps(), default=0) for run in runs), settings.train.last_step(batches.steps_per_epoch)
    )
    group.lengths = lengths_met(batches_by_seed, steps) or group.lengths
    if steps:
        logger.info("Compiling the step, for queries of up to %s words.", ", ".join(map(str, group.lengths)))
    feed = choose_feed(group, batches_by_seed, data.corpus.scan.rows, evaluator.input_bytes(val))

    if devices.is_first_process():
        if parent:
            parent.mark()
        for run in runs:
            run.begin(data, report, initial)
    wait_for_all_processes("folders")

    if steps:
        programs = group.compile_ahead(feed)
        programs += map(compile_soon, evaluator.lowered(trainer.abstract_state.params, val))
        _ = feed.store  # It loads meanwhile.
        concurrent.futures.wait(programs)
    density = positions.position_density(positions.fractions(batches.queries))
    val_inputs = list(evaluator.inputs(val)) if feed.name == "device" else None

    def validate(weights: Params) -> dict[str, float]:
        (answers,) = evaluator.answer(trainer.gather(weights), val, [settings.ranking.weight], val_inputs)
        return validation_scores(answers.ranked, val, density, evaluator.rules)

    taken = data.fitted_weights() | (initial.taken if initial else {})
    seeds = []
    for run in runs:
        label = f"Seed {run.settings.seed}: " if len(runs) > 1 else ""
        seeds.append(SeedRun(*run, trainer, batches.steps_per_epoch, validate, label, hooks.callbacks, taken))
    fit(group, feed, seeds, with_signals=hooks.save_on_signal, profile=hooks.profile)
    return {
        seed.seed: seed.failure or run.finish(seed, data, batches, evaluator, feed.name)
        for run, seed in zip(runs, seeds, strict=True)
    }


@contextlib.contextmanager
def _first_process_first() -> Iterator[None]:
    """The others wait, and then find the first one's work done."""
    if not devices.is_first_process():
        wait_for_all_processes("prepare")
    yield
    if devices.is_first_process():
        wait_for_all_processes("prepare")
