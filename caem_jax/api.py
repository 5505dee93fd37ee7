"""The commands as Python functions, for notebooks and scripts. They take no flags and handle no signals."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from caem_jax import files
from caem_jax.config.loading import load_config
from caem_jax.errors import CaemError, Diverged
from caem_jax.evaluation.reevaluation import Reevaluation
from caem_jax.experiments import running, studies
from caem_jax.experiments.sweep import plan, with_grid
from caem_jax.inference.grounder import Moment
from caem_jax.readers.predictions import prediction_lines, read_predictions
from caem_jax.report.summary import run_summary
from caem_jax.storage.model_folder import load_model
from caem_jax.storage.run_folder import RunFolder
from caem_jax.storage.seeds_folder import seed_folder
from caem_jax.training import run
from caem_jax.training.callbacks import Callback
from caem_jax.training.job import Hooks


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """A model's scores and predictions. It prints as the table that the commands print.

    Attributes:
        metrics: Everything that a run's metrics.json holds.
        predictions: For each split, each query's best moments by the query's id.
        folder: The run folder or model folder.
    """

    metrics: dict[str, Any]
    predictions: dict[str, dict[Any, list[Moment]]]
    folder: files.Path

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """By split and metric, in percent, as in `scores["test_ood"]["R@1,IoU=0.5"]`."""
        return self.metrics["splits"]

    def __repr__(self) -> str:
        return run_summary(self.metrics)


def _of_run(path: files.PathLike) -> Result:
    folder = RunFolder(path)
    predictions = {
        file.stem: {line.qid: [Moment(*span) for span in line.spans] for line in read_predictions(file)}
        for file in folder.predictions("val").parent.glob("*.jsonl")
    }
    return Result(folder.metrics(), predictions, folder.path)


def _config(config: ConfigDict | str) -> ConfigDict:
    return load_config(config) if isinstance(config, str) else config


def train(config: ConfigDict | str, workdir: files.PathLike, *, callbacks: Sequence[Callback] = ()) -> Result:
    """Trains or resumes a run, and scores the checkpoint that val chooses. A finished run is only read.

    An interrupt loses the steps since the last checkpoint, and the same call resumes from there.

    Args:
        config: What `load_config` returns, or a name that it takes.
        workdir: The run folder.
        callbacks: Functions that receive each `LogRow`, and may raise `StopTraining`.
    """
    run.train_and_evaluate(_config(config), workdir, Hooks(callbacks, with_signals=False))
    return _of_run(workdir)


def train_seeds(
    config: ConfigDict | str, workdir: files.PathLike, seeds: Sequence[int], *, callbacks: Sequence[Callback] = ()
) -> list[Result]:
    """As `train`, for several seeds in one compiled step. If one diverges, the others finish before it raises.

    Args:
        config: What `load_config` returns, or a name that it takes.
        workdir: The folder for the run folders `seed_0` and so on.
        seeds: The seeds, in the order of the results.
        callbacks: As for `train`. `StopTraining` ends only the seed whose row it answers.
    """
    outcomes = run.train_seeds(_config(config), seeds, workdir, Hooks(callbacks, with_signals=False))
    if failures := [str(outcome) for outcome in outcomes.values() if isinstance(outcome, Diverged)]:
        raise Diverged("\n".join(failures))
    return [_of_run(seed_folder(workdir, seed)) for seed in seeds]


def evaluate(
    model: files.PathLike,
    splits: Sequence[str] | str = (),
    *,
    overrides: Mapping[str, Any] | None = None,
    shift: float = 0.0,
) -> Result:
    """Scores a trained model, on its own data or on other data. Nothing is written.

    Args:
        model: A run folder or a model folder.
        splits: The splits to score. The default is every test split.
        overrides: Config keys that need no retraining, such as `data.annotations`, and any class of your own.
        shift: For DCM's test, the seconds of noise to put in front of each video.
    """
    job = Reevaluation.open(load_model(model), overrides or {}, shift)
    with job.corpus.features:
        results = job.evaluate([splits] if isinstance(splits, str) else splits)
    predictions = {
        split: {
            line["qid"]: [Moment(*span) for span in line["pred_relevant_windows"]]
            for line in prediction_lines(job.corpus.splits[split], ranked)
        }
        for split, ranked in results.ranked.items()
    }
    return Result(results.metrics, predictions, files.absolute(model))


def sweep(
    config: str,
    workdir: files.PathLike,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    study: str | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    overrides: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback] = (),
) -> list[Result]:
    """Trains every combination of a grid, or a study, over seeds. Finished runs are only read.

    Args:
        config: A config's name or file, with its variants.
        workdir: The folder for all runs, which `write_report` reads.
        grid: The values to try by key, as in {"tca.probability": [0, 0.5]}.
        study: A study's name, such as "modules". With a grid, each of its arms gets every combination.
        seeds: The seeds of each setting.
        overrides: Config keys for all runs.
        callbacks: As for `train`.
    """
    if study is not None and study not in studies.STUDIES:
        raise CaemError(f"There is no study {study!r}. Choose among {', '.join(studies.STUDIES)}.")
    arms = with_grid(studies.STUDIES[study] if study else [studies.Arm()], grid or {})
    runs = plan(config, overrides or {}, arms, seeds, workdir)
    running.train_runs(runs, hooks=Hooks(callbacks, with_signals=False))
    return [_of_run(planned.folder) for planned in runs]
