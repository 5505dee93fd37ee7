"""The main job: check and prepare the data, train or resume, and score the chosen weights."""

import contextlib
import dataclasses
import logging
from typing import Any

from ml_collections import ConfigDict

from caem_jax import configuration, files
from caem_jax.data import check, positions, predictions
from caem_jax.data.pipeline import TrainBatches
from caem_jax.models.build import Params
from caem_jax.models.saved import flat_weights
from caem_jax.storage.model_folder import SavedModel, save_model
from caem_jax.storage.run_folder import RunFolder
from caem_jax.training import devices, examples, results
from caem_jax.training.data import TrainingData
from caem_jax.training.evaluation import Evaluator, validation_scores
from caem_jax.training.loop import Loop
from caem_jax.training.step import Trainer

logger = logging.getLogger(__name__)


def train_and_evaluate(config: ConfigDict, workdir: files.PathLike) -> dict[str, Any]:
    """Returns the content of the run's metrics.json. Called again, it resumes; a finished run is only read."""
    config, run = configuration.with_absolute_paths(config), RunFolder(workdir)
    run.refuse_another_run(config)
    placement = devices.Placement(config.train.batch_size, config.train.shard_weights)
    with contextlib.ExitStack() as stack:
        with devices.first_process_first("prepare"):
            data = TrainingData.load(config)
            stack.enter_context(data.corpus.features)
            if devices.is_first_process():
                stack.enter_context(run.lock())
            run.refuse_another_run(config, data.fingerprints())
            finished = run.finished
            if not finished:
                report = check.check_corpus(data.corpus, data.vocabulary)
                logger.info("%s", check.describe_check(report))
                sizes, batches = data.open()
                words, features = data.vocabulary, data.corpus.describe_features()
                blank = SavedModel(
                    config,
                    sizes,
                    {},
                    words.words,
                    words.vectors,
                    features,
                    origin={"fingerprints": data.fingerprints()},
                    text_encoder=data.text_encoder,
                )
                if devices.is_first_process():
                    run.write_config(config, data.fingerprints())
                    files.write_json(run.path / "check.json", report)
                    if not (run.assets / "model.json").exists():
                        save_model(blank, run.assets)
        if finished:
            logger.info("The run in %s has already finished.", run.path)
            return run.metrics()
        logger.info("Training %s on %s, in %s", config.name, devices.describe_devices(), run.path)
        devices.warn_of_idle_gpu()
        return _fit_and_score(data, batches, blank, Trainer(config, sizes, batches.steps_per_epoch, placement), run)


def _fit_and_score(
    data: TrainingData, batches: TrainBatches, blank: SavedModel, trainer: Trainer, run: RunFolder
) -> dict[str, Any]:
    corpus, config = data.corpus, blank.config
    evaluator = Evaluator(config, trainer.model, batches.store, data.vocabulary, trainer.placement)
    val = corpus.splits["val"]
    density = positions.position_density(positions.fractions(corpus.splits["train"]))

    def validate(weights: Params) -> dict[str, float]:
        return validation_scores(evaluator.rank(trainer.gather(weights), val, [config.caf.weight])[0], val, density)

    best = Loop(config, trainer, batches, validate, run).fit()
    weights = trainer.gather(best.weights)
    scored = results.evaluate_splits(evaluator, weights, corpus, ["val", *corpus.tests], lambdas=True)
    selection = {
        "metric": config.train.select,
        "split": "val",
        "val_carved_from_train": "val" in corpus.carved,
        "step": best.step,
        "epoch": best.step // batches.steps_per_epoch,
        "score": best.score,
    }
    summary: dict[str, Any] = scored.metrics | {"selection": selection, "devices": devices.describe_devices()}
    kept = results.keep_for_report(evaluator, weights, corpus, scored)
    if devices.is_first_process():
        origin = blank.origin | {"selection": selection, "notes": summary["notes"]}
        save_model(
            dataclasses.replace(blank, weights=flat_weights(weights), scores=summary["splits"], origin=origin),
            run.model,
        )
        results.write_predictions(run, corpus, scored)
        for split, queries in corpus.splits.items():
            files.write_json_lines(run.truth(split), predictions.truth_lines(queries))
        files.write_json_lines(run.examples_file, [kept | {"tca": examples.tca_examples(batches)}])
        files.write_json(run.metrics_file, summary)
    return summary
