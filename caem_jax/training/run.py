"""The main job: check and prepare the data, train or resume, and score the chosen weights."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from caem_jax import devices, files
from caem_jax.config import loading
from caem_jax.data import check, positions
from caem_jax.errors import Diverged
from caem_jax.evaluation import examples, results
from caem_jax.evaluation.evaluator import Evaluator, validation_scores
from caem_jax.inputs.assembly import batch_settings
from caem_jax.inputs.pipeline import TrainBatches
from caem_jax.models.build import Params
from caem_jax.models.saved import flat_weights
from caem_jax.readers import predictions
from caem_jax.storage.checkpoints import wait_for_all_processes
from caem_jax.storage.model_folder import SavedModel, Sizes, save_model
from caem_jax.storage.run_folder import RunFolder
from caem_jax.storage.seeds_folder import SeedsFolder
from caem_jax.training.data import TrainingData
from caem_jax.training.group import SeedGroup
from caem_jax.training.loop import fit
from caem_jax.training.residence import choose_feed
from caem_jax.training.seed_run import SeedRun
from caem_jax.training.step import Trainer

logger = logging.getLogger(__name__)

# The content of a run's metrics.json, or why it has none.
Outcome = dict[str, Any] | Diverged


class _Run(NamedTuple):
    config: ConfigDict
    folder: RunFolder


def train_and_evaluate(config: ConfigDict, workdir: files.PathLike) -> dict[str, Any]:
    """Returns the content of the run's metrics.json. Called again, it resumes; a finished run is only read."""
    SeedsFolder(workdir).refuse_a_single_run()
    (outcome,) = train_together(config, {config.seed: workdir}).values()
    if isinstance(outcome, Diverged):
        raise outcome
    return outcome


def train_seeds(config: ConfigDict, seeds: Sequence[int], workdir: files.PathLike) -> dict[int, Outcome]:
    """Trains the seeds together, into the run folders `workdir`/seed_N. One that diverges gives its error."""
    parent = SeedsFolder(workdir)
    return train_together(config, parent.run_folders(seeds), parent)


def train_together(
    config: ConfigDict, folders: dict[int, files.PathLike], parent: SeedsFolder | None = None
) -> dict[int, Outcome]:
    """As `train_seeds`, with any run folder for each seed."""
    config = loading.with_absolute_paths(config)
    runs = [_Run(loading.with_overrides(config, {"seed": seed}), RunFolder(path)) for seed, path in folders.items()]
    for run in runs:
        run.folder.refuse_another_run(run.config)
    placement = devices.Placement(config.train.batch_size, config.train.shard_weights)
    with contextlib.ExitStack() as stack:
        with first_process_first("prepare"):
            data = TrainingData.load(config)
            stack.enter_context(data.corpus.features)
            fingerprints = data.fingerprints()
            for run in runs:
                if devices.is_first_process():
                    stack.enter_context(run.folder.lock())
                run.folder.refuse_another_run(run.config, fingerprints)
                if run.folder.finished:
                    logger.info("The run in %s has already finished.", run.folder.path)
            outcomes: dict[int, Outcome] = {
                run.config.seed: run.folder.metrics() for run in runs if run.folder.finished
            }
            if unfinished := [run for run in runs if run.config.seed not in outcomes]:
                report = check.check_corpus(data.corpus, data.vocabulary)
                logger.info("%s", check.describe_check(report))
                sizes, batches = data.open()
        if unfinished:
            job = _Job(data, sizes, batches, unfinished, placement)
            if devices.is_first_process():
                if parent:
                    parent.mark()
                job.begin_folders(report)
            wait_for_all_processes("folders")
            outcomes |= job.fit_and_score()
    return {seed: outcomes[seed] for seed in folders}


@contextlib.contextmanager
def first_process_first(name: str) -> Iterator[None]:
    """The others wait, and then find the first one's work done."""
    if not devices.is_first_process():
        wait_for_all_processes(name)
    yield
    if devices.is_first_process():
        wait_for_all_processes(name)


class _Job:
    """Runs that differ only in their seed, with the data and the compiled programs that they share."""

    def __init__(
        self, data: TrainingData, sizes: Sizes, batches: TrainBatches, runs: list[_Run], placement: devices.Placement
    ) -> None:
        self._data, self._sizes, self._batches, self._runs = data, sizes, batches, runs
        config, corpus, self._fingerprints = runs[0].config, data.corpus, data.fingerprints()
        where = ", ".join(str(run.folder.path) for run in runs)
        logger.info("Training %s on %s, in %s", config.name, devices.describe_devices(), where)
        devices.warn_of_idle_gpu()
        self._trainer = Trainer(config, sizes, batches.steps_per_epoch, placement)
        logger.info(
            "Precision: {dtype} values, with products in {products} (model.precision={setting}).".format(
                **self._trainer.precision
            )
        )
        self._evaluator = Evaluator(config, self._trainer.model, batches.store, data.vocabulary, placement)
        seeds = [batches.with_settings(batch_settings(run.config, sizes)) for run in runs]
        self._group = SeedGroup(self._trainer, seeds, config.train.log_every)
        val_bytes = self._evaluator.input_bytes(corpus.splits["val"])
        self._feed = choose_feed(config, self._group, seeds, corpus.scan.rows, val_bytes)

    def _blank_model(self, run: _Run) -> SavedModel:
        data = self._data
        words, features = data.vocabulary, data.corpus.describe_features()
        origin = {"fingerprints": self._fingerprints}
        return SavedModel(
            run.config,
            self._sizes,
            {},
            words.words,
            words.vectors,
            features,
            origin=origin,
            text_encoder=data.text_encoder,
        )

    def begin_folders(self, report: dict[str, Any]) -> None:
        for run in self._runs:
            run.folder.write_config(run.config, self._fingerprints)
            files.write_json(run.folder.path / "check.json", report)
            if not (run.folder.assets / "model.json").exists():
                save_model(self._blank_model(run), run.folder.assets)

    def fit_and_score(self) -> dict[int, Outcome]:
        splits, evaluator, trainer = self._data.corpus.splits, self._evaluator, self._trainer
        val, density = splits["val"], positions.position_density(positions.fractions(splits["train"]))
        kept = list(evaluator.inputs(val)) if self._feed.name == "device" else None

        def validate(weights: Params) -> dict[str, float]:
            (ranked,) = evaluator.rank(trainer.gather(weights), val, [evaluator.config.caf.weight], kept)
            return validation_scores(ranked, val, density)

        def label(run: _Run) -> str:
            return f"Seed {run.config.seed}: " if len(self._runs) > 1 else ""

        seeds = [SeedRun(*run, trainer, self._batches.steps_per_epoch, validate, label(run)) for run in self._runs]
        fit(self._group, self._feed, seeds)
        return {seed.config.seed: seed.failure or self._score(seed) for seed in seeds}

    def _score(self, seed: SeedRun) -> dict[str, Any]:
        corpus, evaluator, run, best = self._data.corpus, self._evaluator, seed.folder, seed.best
        weights = self._trainer.gather(best.weights)
        scored = results.evaluate_splits(evaluator, weights, corpus, ["val", *corpus.tests], lambdas=True)
        selection = {
            "metric": seed.config.train.select,
            "split": "val",
            "val_carved_from_train": "val" in corpus.carved,
            "step": best.step,
            "epoch": best.step // seed.steps_per_epoch,
            "score": best.score,
        }
        summary: dict[str, Any] = scored.metrics | {
            "seed": seed.config.seed,
            "selection": selection,
            "devices": devices.describe_devices(),
            "placement": self._feed.name,
        }
        kept = results.keep_for_report(evaluator, weights, corpus, scored)
        if devices.is_first_process():
            blank = self._blank_model(_Run(seed.config, run))
            origin = blank.origin | {
                "selection": selection,
                "notes": summary["notes"],
                "precision": summary["precision"],
            }
            save_model(
                dataclasses.replace(blank, weights=flat_weights(weights), scores=summary["splits"], origin=origin),
                run.model,
            )
            results.write_predictions(run, corpus, scored)
            for split, queries in corpus.splits.items():
                files.write_json_lines(run.truth(split), predictions.truth_lines(queries))
            files.write_json_lines(run.examples_file, [kept | {"tca": examples.tca_examples(self._batches)}])
            files.write_json(run.metrics_file, summary)
        return summary
