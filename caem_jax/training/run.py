"""The main job: check and prepare the data, train or resume, and score the chosen weights.

From here the way leads through `loop.fit` to `step.SeedGroup.step`.
"""

import concurrent.futures
import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from caem_jax import devices, files
from caem_jax.backbones.build import Params
from caem_jax.config.departures import describe_departures
from caem_jax.config.settings import Settings
from caem_jax.data import check, positions
from caem_jax.data.batches import TrainBatches
from caem_jax.data.feeds import lengths_met
from caem_jax.errors import Diverged
from caem_jax.evaluation.evaluator import Evaluator, validation_scores
from caem_jax.files import wait_for_all_processes
from caem_jax.inference.windows import Windowing
from caem_jax.storage.outputs import RUN
from caem_jax.storage.run_folder import SeedsFolder
from caem_jax.training.compiling import compile_soon, compiling_cancelled_on_interrupt
from caem_jax.training.contract import require_contract
from caem_jax.training.data import TrainingData, choose_feed
from caem_jax.training.fine_tuning import InitialWeights, initial_weights
from caem_jax.training.logs import Callback
from caem_jax.training.loop import fit
from caem_jax.training.records import Run, claim_runs
from caem_jax.training.seed import SeedRun
from caem_jax.training.step import SeedGroup, Trainer, placement_of

logger = logging.getLogger(__name__)


class RunOptions(NamedTuple):
    """What a caller asks of a run beside its config. None of it changes a step."""

    callbacks: Sequence[Callback] = ()
    save_on_signal: bool = False  # whether SIGTERM and Ctrl-C save before they stop
    overwrite: bool = False  # whether a stranger's files in a run folder may be replaced
    profile: int = 0  # how many steps to trace


def train_runs(
    settings: Settings, folders: Mapping[int, files.PathLike], options: RunOptions, parent: SeedsFolder | None = None
) -> None:
    """Trains the seeds together, each into its folder.

    Called again, it resumes, and a finished run is only read. A seed that diverges raises once the others are done.
    """
    runs = claim_runs(settings, folders, parent, options.overwrite)
    settings = runs[0].settings
    placement = placement_of(settings)
    with contextlib.ExitStack() as stack:
        with _first_process_first():
            data = TrainingData(settings)
            stack.enter_context(data.corpus.features)
            if settings.own_classes():
                require_contract(settings, data.sizes)
            # Once every run has a checkpoint, the folder that they started from is no longer needed.
            initial = None if all(run.folder.steps() for run in runs) else initial_weights(settings, data.sizes)
            # A lock makes its folder, so the runs that have begun, and so may be refused, come first.
            for run in sorted(runs, key=lambda run: not RUN.wrote(run.folder.path)):
                if devices.is_first_process():
                    stack.enter_context(run.folder.lock())
                run.folder.refuse_another_run(run.settings, data.fingerprints)
                run.require_same_past(settings.batches.steps_per_epoch(len(data.corpus.splits["train"])))
            unfinished = [run for run in runs if not run.is_done()]
            if not unfinished:
                if options.profile:
                    logger.warning("No step is left to profile. Train in a new folder for that.")
                return
            where = ", ".join(str(run.folder.path) for run in unfinished)
            logger.info("Training %s on %s, in %s", settings.name, devices.describe_devices(), where)
            logger.info("%s\n", describe_departures(settings))
            report = check.check_corpus(data.corpus, data.text)
            logger.info("%s", check.describe_check(report))
            batches = data.batches()
        with compiling_cancelled_on_interrupt():
            failures = _train(unfinished, data, batches, placement, initial, report, parent, options)
    wait_for_all_processes("results")
    if failures:
        raise Diverged("\n".join(failures), finished=[run.folder.metrics() for run in runs if run.folder.finished])


def _train(
    runs: Sequence[Run],
    data: TrainingData,
    batches: TrainBatches,
    placement: devices.Placement,
    initial: InitialWeights | None,
    report: dict[str, Any],
    parent: SeedsFolder | None,
    options: RunOptions,
) -> list[str]:
    """Returns the message of each seed that diverged."""
    settings = runs[0].settings
    devices.warn_of_idle_gpu()

    trainer = Trainer(settings, data.sizes, batches.steps_per_epoch, placement)
    precision = "Precision: {dtype} values, with products in {products} (model.precision={setting})."
    logger.info("It has %s parameters. %s", f"{trainer.parameter_count:,}", precision.format(**trainer.precision))
    longest = data.corpus.describe_features()["longest_video"]
    windowing = Windowing(batches.store.sampling, settings.data.center, data.sizes.footage, longest)
    evaluator = Evaluator(settings, trainer.model, windowing, data.corpus, data.text, placement)
    val = data.corpus.splits["val"]
    batches_by_seed = [batches.with_seed(run.settings.seed) for run in runs]
    start = min(max(run.folder.steps(), default=0) for run in runs)
    steps = range(start, settings.train.last_step(batches.steps_per_epoch))
    lengths = lengths_met(batches_by_seed, steps)
    if steps:
        logger.info("Compiling the step, for queries of up to %s words.", ", ".join(map(str, lengths)))
    group = SeedGroup(trainer, batches_by_seed, settings.train.log_every, lengths)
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
        seeds.append(SeedRun(*run, trainer, batches.steps_per_epoch, validate, label, options.callbacks, taken))
    fit(group, feed, seeds, with_signals=options.save_on_signal, profile=options.profile)
    for run, seed in zip(runs, seeds, strict=True):
        if not seed.failure:
            run.finish(seed, data, batches, evaluator, feed.name)
    return [str(seed.failure) for seed in seeds if seed.failure]


@contextlib.contextmanager
def _first_process_first() -> Iterator[None]:
    """The others wait, and then find the first one's work done."""
    if not devices.is_first_process():
        wait_for_all_processes("prepare")
    yield
    if devices.is_first_process():
        wait_for_all_processes("prepare")
