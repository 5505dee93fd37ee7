"""What a run writes into its folder before its first step and after its last."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from caem_jax import devices, files, metrics
from caem_jax.config.settings import Settings
from caem_jax.data.batches import TrainBatches
from caem_jax.errors import CaemError, argument
from caem_jax.evaluation import examples
from caem_jax.evaluation.evaluator import Evaluator
from caem_jax.evaluation.results import evaluate_splits
from caem_jax.evaluation.run_metrics import ChosenCheckpoint, RunMetrics, as_json
from caem_jax.readers.predictions import truth_lines
from caem_jax.storage import outputs, source_code
from caem_jax.storage.model_folder import SavedModel, flat_weights, read_saved_model, save_model
from caem_jax.storage.run_folder import FORMAT_VERSION, SEEDS, RunFolder, SeedsFolder
from caem_jax.training.data import TrainingData
from caem_jax.training.fine_tuning import InitialWeights
from caem_jax.training.logs import write_test_scores
from caem_jax.training.seed import SeedRun
from caem_jax.training.step import learning_rate

logger = logging.getLogger(__name__)


class Run(NamedTuple):
    settings: Settings
    folder: RunFolder

    def is_done(self) -> bool:
        folder = self.folder
        if not outputs.RUN.wrote(folder.path) or not folder.finished or folder.other_length(self.settings):
            return False
        if folder.config_file.exists() and folder.has_a_whole_model():
            logger.info("The run in %s has already finished.", folder.path)
            return True
        if not folder.steps():
            raise CaemError(
                f"The run in {folder.path} has finished, but its model is gone or damaged, and so are its checkpoints. "
                f"Restore them from a copy, or train again in a new {argument('workdir')}."
            )
        logger.warning("The finished run in %s is not whole. It is rebuilt from its checkpoint.", folder.path)
        return False

    def require_same_past(self, steps_per_epoch: int) -> None:
        """A run may change its length only if the steps that it has taken would have been the same."""
        folder = self.folder
        changes = "; ".join(
            f"{key.name} ({old} there, {new} here)" for key, old, new in folder.other_length(self.settings)
        )
        if not changes:
            return
        saved = folder.last_saved_with()
        if not (saved or folder.finished):
            return
        new = self.settings.train
        done = np.arange(max(folder.steps(), default=0))
        if saved is None:
            reason = "Its checkpoints are gone"
        elif new.last_step(steps_per_epoch) < len(done):
            reason = f"It has already taken {len(done)} steps"
        elif np.any(learning_rate(saved.train, steps_per_epoch)(done) != learning_rate(new, steps_per_epoch)(done)):
            reason = "Its learning rate so far would have been another"
        else:
            return
        finish = "" if folder.finished else "let it finish, and then "
        raise CaemError(
            f"{folder.path} holds another run, which differs in {changes}. {reason}. To go on from its weights, "
            f"{finish}set train.init_from={folder.path} in a new {argument('workdir')}."
        )

    def begin(self, data: TrainingData, report: dict[str, Any], initial: InitialWeights | None) -> None:
        """Writes the config, the report on the data, and a model without weights."""
        folder = self.folder
        code = folder.code() if outputs.RUN.wrote(folder.path) else []
        if folder.other_length(self.settings):
            folder.metrics_file.unlink(missing_ok=True)  # They would pass for the longer run's.
        is_rebuilt = bool(code) and folder.finished
        if (now := source_code.record(self.settings)) not in code[-1:] and not is_rebuilt:
            code.append(now)
        origin: dict[str, Any] = {"fingerprints": data.fingerprints, "code": code}
        outputs.clear(folder.path, outputs.RUN)
        outputs.remove_leftovers(folder.path)
        folder.write_config(self.settings, origin)
        files.write_json(folder.path / "check.json", report)
        origin["videos"] = data.videos
        # A resumed run no longer reads the model that it started from, so it keeps what it recorded of that.
        with contextlib.suppress(CaemError, KeyError):
            origin["init_from"] = initial.record() if initial else read_saved_model(folder.assets).origin["init_from"]
        blank = SavedModel(
            self.settings,
            data.sizes,
            weights={},
            words=data.text.words,
            word_vectors=data.text.vectors,
            features=data.corpus.describe_features(),
            origin=origin,
            text_encoder=data.text_encoder,
        )
        save_model(blank, folder.assets, overwrite=True)

    def finish(
        self, seed: SeedRun, data: TrainingData, batches: TrainBatches, evaluator: Evaluator, placement: str
    ) -> dict[str, Any]:
        """Scores the chosen weights, and writes the model, the predictions, and last of all the metrics."""
        corpus = data.corpus
        weights = seed.best_weights()
        results = evaluate_splits(evaluator, weights, ["val", *corpus.tests], lambdas=True)
        selection = ChosenCheckpoint(
            metric=self.settings.train.select,
            split="val",
            val_carved_from_train="val" in corpus.carved,
            step=seed.best.step,
            epoch=seed.in_epochs(seed.best.step),
            score=seed.best.score,
            epochs_trained=seed.in_epochs(seed.ends_at),
        )
        results.metrics = results.metrics._replace(
            seed=seed.seed, selection=selection, devices=devices.describe_devices(), placement=placement
        )
        _note_if_no_better_than_blind(results.metrics)
        summary = as_json(results.metrics)
        if not devices.is_first_process():
            return summary

        blank = read_saved_model(self.folder.assets)
        origin = blank.origin | {name: summary[name] for name in ("selection", "notes", "precision")}
        model = dataclasses.replace(blank, weights=flat_weights(weights), scores=summary["splits"], origin=origin)
        save_model(model, self.folder.model, overwrite=True)
        results.write_submission(self.folder)
        for split in corpus.splits:
            files.write_json_lines(self.folder.truth(split), truth_lines(corpus.asked(split)))
        for_report = {"format_version": FORMAT_VERSION, "tca": examples.tca_examples(batches)}
        files.write_json_lines(self.folder.examples_file, [for_report])
        write_test_scores(
            self.folder, seed.ends_at, {split: scores for split, scores in summary["splits"].items() if split != "val"}
        )
        results.write(self.folder)
        return summary


def claim_runs(
    settings: Settings, folders: Mapping[int, files.PathLike], parent: SeedsFolder | None, overwrite: bool
) -> list[Run]:
    """A run for each seed, once its folder is known to be free or to hold that very run."""
    settings = settings.with_absolute_paths()
    if parent:
        outputs.claim(parent.path, SEEDS, overwrite=overwrite)
    for path in folders.values():
        outputs.claim(path, outputs.RUN, settings.input_paths(), overwrite)
        settings = RunFolder(path).with_its_former_values(settings)
    runs = [Run(settings.changed({"seed": seed}), RunFolder(path)) for seed, path in folders.items()]
    for run in runs:
        run.folder.refuse_another_run(run.settings)
        run.folder.warn_of_other_code(run.settings)
    return runs


def _note_if_no_better_than_blind(result: RunMetrics) -> None:
    own = result.splits["val"][metrics.HEADLINE]
    blind = result.baselines["best fixed window"].splits["val"][metrics.HEADLINE]
    if own <= blind:
        note = (
            f"With seed {result.seed}, the model does no better on val than a fixed window that sees no video "
            f"({metrics.HEADLINE} is {own:.1f} against {blind:.1f}). It may need more labels or more epochs."
        )
        logger.warning("%s", note)
        result.notes.append(note)
