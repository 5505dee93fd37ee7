"""Runs that differ only in their seed, from their first step to their results."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from caem_jax import devices, files, metrics
from caem_jax.config.keys import RunSettings
from caem_jax.data import positions
from caem_jax.errors import CaemError, Diverged
from caem_jax.evaluation import examples, results
from caem_jax.evaluation.evaluator import Evaluator, validation_scores
from caem_jax.inference.ranking import Ranking
from caem_jax.inputs.assembly import batch_settings
from caem_jax.inputs.pipeline import TrainBatches
from caem_jax.models.build import Params, build_model, param_shapes
from caem_jax.models.saved import flat_weights
from caem_jax.readers import predictions
from caem_jax.storage import outputs
from caem_jax.storage.model_folder import SavedModel, Sizes, load_model, save_model
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training.cadence import Cadence
from caem_jax.training.callbacks import Callback
from caem_jax.training.data import TrainingData
from caem_jax.training.fine_tuning import FineTuning, InitialWeights, frozen_mask, initial_weights
from caem_jax.training.group import SeedGroup
from caem_jax.training.loop import fit
from caem_jax.training.residence import choose_feed
from caem_jax.training.seed_run import SeedRun
from caem_jax.training.step import Trainer

logger = logging.getLogger(__name__)

# The content of a run's metrics.json, or why it has none.
Outcome = dict[str, Any] | Diverged


class Run(NamedTuple):
    config: ConfigDict
    folder: RunFolder

    @property
    def seed(self) -> int:
        return RunSettings.of(self.config).seed


class Hooks(NamedTuple):
    callbacks: Sequence[Callback] = ()
    with_signals: bool = True  # whether SIGTERM and Ctrl-C save before they stop
    overwrite: bool = False  # whether a stranger's files in the run folder may be replaced


NO_HOOKS = Hooks()


class StartingPoint(NamedTuple):
    model: SavedModel
    weights: InitialWeights


def starting_point(runs: Sequence[Run], sizes: Sizes) -> StartingPoint | None:
    """What `train.init_from` gives. Once every run has a checkpoint, that folder is no longer needed."""
    config = runs[0].config
    if (settings := FineTuning.of(config)).init_except and not settings.init_from:
        raise CaemError("train.init_except goes with train.init_from. Set that too, or remove it.")
    if not (settings.init_from or settings.freeze) or all(run.folder.steps() for run in runs):
        return None
    shapes = param_shapes(build_model(config, sizes), sizes)
    frozen_mask(config, shapes)  # A wrong name is refused before anything is written.
    if not settings.init_from:
        return None
    source = load_model(settings.init_from)
    weights = initial_weights(config, sizes, shapes, source)
    logger.info("Starting from %s. %s", settings.init_from, weights.describe())
    return StartingPoint(source, weights)


def _no_better_than_blind(summary: dict[str, Any]) -> str:
    own = summary["splits"]["val"][metrics.HEADLINE]
    blind = summary["baselines"]["best fixed window"]["splits"]["val"][metrics.HEADLINE]
    if own > blind:
        return ""
    return (
        f"With seed {summary['seed']}, the model does no better on val than a fixed window that sees no video "
        f"({metrics.HEADLINE} is {own:.1f} against {blind:.1f}). It may need more labels or more epochs."
    )


class Job:
    """Runs that differ only in their seed, with the data and the compiled programs that they share."""

    def __init__(
        self,
        data: TrainingData,
        batches: TrainBatches,
        runs: list[Run],
        placement: devices.Placement,
        start: StartingPoint | None,
    ) -> None:
        self._data, self._batches, self._runs, self._start, sizes = data, batches, runs, start, data.sizes
        config, corpus, self._fingerprints = runs[0].config, data.corpus, data.fingerprints()
        self._origins: dict[int, dict[str, Any]] = {}
        if start:
            record = start.weights.record() | {"training_videos": sorted(start.model.training_videos() or ())}
            self._origins = {run.seed: {"init_from": record} for run in runs}
        where = ", ".join(str(run.folder.path) for run in runs)
        logger.info("Training %s on %s, in %s", RunSettings.of(config).name, devices.describe_devices(), where)
        devices.warn_of_idle_gpu()
        self._trainer = Trainer(config, sizes, batches.steps_per_epoch, placement)
        logger.info(
            "Precision: {dtype} values, with products in {products} (model.precision={setting}).".format(
                **self._trainer.precision
            )
        )
        self._evaluator = Evaluator(config, self._trainer.model, batches.store, data.vocabulary, placement)
        seeds = [batches.with_settings(batch_settings(run.config, sizes)) for run in runs]
        self._group = SeedGroup(self._trainer, seeds, Cadence.of(config).log_every)
        val_bytes = self._evaluator.input_bytes(corpus.splits["val"])
        self._feed = choose_feed(config, self._group, seeds, corpus.scan.rows, val_bytes)

    def _blank_model(self, run: Run) -> SavedModel:
        data = self._data
        words, features = data.vocabulary, data.corpus.describe_features()
        videos = {split: sorted({q.video for q in queries}) for split, queries in data.corpus.splits.items()}
        origin: dict[str, Any] = {"fingerprints": self._fingerprints, "videos": videos}
        origin |= self._origins.get(run.seed, {})
        return SavedModel(
            run.config,
            data.sizes,
            {},
            words.words,
            words.vectors,
            features,
            origin=origin,
            text_encoder=data.text_encoder,
        )

    def begin_folders(self, report: dict[str, Any]) -> None:
        for run in self._runs:
            outputs.clear(run.folder.path, outputs.RUN)
            outputs.remove_leftovers(run.folder.path)
            run.folder.write_config(run.config, self._fingerprints)
            files.write_json(run.folder.path / "check.json", report)
            # A resumed run no longer reads the model that it started from, so it keeps what it recorded of that.
            with contextlib.suppress(CaemError):
                if init_from := load_model(run.folder.assets).origin.get("init_from"):
                    self._origins.setdefault(run.seed, {"init_from": init_from})
            save_model(self._blank_model(run), run.folder.assets, overwrite=True)

    def fit_and_score(self, hooks: Hooks) -> dict[int, Outcome]:
        splits, evaluator, trainer = self._data.corpus.splits, self._evaluator, self._trainer
        val, density = splits["val"], positions.position_density(positions.fractions(splits["train"]))
        kept = list(evaluator.inputs(val)) if self._feed.name == "device" else None

        def validate(weights: Params) -> dict[str, float]:
            (ranked,) = evaluator.rank(trainer.gather(weights), val, [Ranking.of(evaluator.config).weight], kept)
            return validation_scores(ranked, val, density)

        def seed_run(run: Run) -> SeedRun:
            label = f"Seed {run.seed}: " if len(self._runs) > 1 else ""
            initial = self._start.weights.taken if self._start else None
            return SeedRun(*run, trainer, self._batches.steps_per_epoch, validate, label, hooks.callbacks, initial)

        seeds = [seed_run(run) for run in self._runs]
        fit(self._group, self._feed, seeds, with_signals=hooks.with_signals)
        return {seed.seed: seed.failure or self._score(seed) for seed in seeds}

    def _score(self, seed: SeedRun) -> dict[str, Any]:
        corpus, evaluator, run, best = self._data.corpus, self._evaluator, seed.folder, seed.best
        weights = self._trainer.gather(best.weights)
        scored = results.evaluate_splits(evaluator, weights, corpus, ["val", *corpus.tests], lambdas=True)
        selection = {
            "metric": Cadence.of(seed.config).select,
            "split": "val",
            "val_carved_from_train": "val" in corpus.carved,
            "step": best.step,
            "epoch": best.step // seed.steps_per_epoch,
            "score": best.score,
            "epochs_trained": seed.ends_at // seed.steps_per_epoch,
        }
        summary: dict[str, Any] = scored.metrics | {
            "seed": seed.seed,
            "selection": selection,
            "devices": devices.describe_devices(),
            "placement": self._feed.name,
        }
        if note := _no_better_than_blind(summary):
            logger.warning("%s", note)
            summary["notes"].append(note)
        kept = results.keep_for_report(evaluator, weights, corpus, scored)
        if devices.is_first_process():
            blank = self._blank_model(Run(seed.config, run))
            origin = blank.origin | {
                "selection": selection,
                "notes": summary["notes"],
                "precision": summary["precision"],
            }
            save_model(
                dataclasses.replace(blank, weights=flat_weights(weights), scores=summary["splits"], origin=origin),
                run.model,
                overwrite=True,
            )
            results.write_predictions(run, corpus, scored)
            for split, queries in corpus.splits.items():
                files.write_json_lines(run.truth(split), predictions.truth_lines(queries))
            files.write_json_lines(run.examples_file, [kept | {"tca": examples.tca_examples(self._batches)}])
            files.write_json(run.metrics_file, summary)
        return summary
