"""Checking data, training and sweeping."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from caem_jax import devices, files
from caem_jax.api.models import Result
from caem_jax.config.loading import read_settings
from caem_jax.config.settings import Settings
from caem_jax.data.check import check_corpus
from caem_jax.data.corpus import load_corpus
from caem_jax.data.text import load_text
from caem_jax.errors import CaemError, argument
from caem_jax.evaluation.ceiling import add_ceilings
from caem_jax.storage.outputs import REPORT, claim
from caem_jax.storage.run_folder import SeedsFolder
from caem_jax.training.data import TrainingData
from caem_jax.training.logs import Callback
from caem_jax.training.run import RunOptions, train_runs
from caem_jax.training.sweeps import cross_validated, plan_sweep, train_sweep


def default_workdir(name: str) -> str:
    return os.path.join("runs", re.sub(r"\W+", "-", name))


def _trainable(config: ConfigDict | str) -> Settings:
    settings = read_settings(config)
    settings.data.feature_paths()  # Missing features are reported before anything slow.
    return settings


def check(config: ConfigDict | str) -> dict[str, Any]:
    """Reports on a config's data without training, as `caem check --json` does.

    Args:
        config: What `load_config` returns, or a name that it takes.

    Example:
        print(caem_jax.check("demo")["splits"]["train"]["queries"])
    """
    settings = read_settings(config)
    corpus = load_corpus(settings.data, tolerate_missing=True)
    with corpus.features:
        text, _ = load_text(settings.text, corpus.usable_queries())
        report = check_corpus(corpus, text)
        add_ceilings(report, settings, corpus)
    if any(corpus.missing.values()) and not settings.data.skip_missing:
        report["notes"].append("Training will stop at the videos without features, unless data.skip_missing is set.")
    return report


def prepare(config: ConfigDict | str) -> files.Path:
    """Builds a config's TFDS data set, unless that has been done, and returns its folder.

    Args:
        config: What `load_config` returns, or a name that it takes.

    Example:
        print(caem_jax.prepare("demo"))
    """
    corpus = TrainingData(_trainable(config)).corpus
    from caem_jax.data import builders

    with corpus.features:
        return builders.prepare(corpus)


def train(
    config: ConfigDict | str,
    workdir: files.PathLike | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    overwrite: bool = False,
    save_on_signal: bool = False,
    profile: int = 0,
) -> Result:
    """Trains or resumes a run, and scores the checkpoint that val chooses. A finished run is only read.

    Args:
        config: What `load_config` returns, or a name that it takes.
        workdir: The run folder. The default is runs/NAME, after the config.
        callbacks: Functions that receive each `LogRow`, and may raise `StopTraining`.
        overwrite: Whether files in the folder that caem-jax did not write may be replaced.
        save_on_signal: Whether Ctrl-C and SIGTERM save a checkpoint, and then raise a `CaemError`. Otherwise an
            interrupt loses the steps since the last checkpoint. Either way, the same call resumes.
        profile: Traces this many steps after compiling, for TensorBoard and Perfetto, into the run folder.

    Example:
        result = caem_jax.train("demo", "runs/demo")
        print(result.scores["test_ood"]["R@1,IoU=0.5"])
    """
    settings = _trainable(config)
    workdir = workdir or default_workdir(settings.name)
    SeedsFolder(workdir).refuse_a_single_run()
    train_runs(settings, {settings.seed: workdir}, RunOptions(callbacks, save_on_signal, overwrite, profile))
    return Result.of_run(workdir)


def train_seeds(
    config: ConfigDict | str,
    workdir: files.PathLike,
    seeds: Sequence[int],
    *,
    callbacks: Sequence[Callback] = (),
    overwrite: bool = False,
    save_on_signal: bool = False,
    profile: int = 0,
) -> list[Result]:
    """As `train`, for several seeds in one compiled step. If one diverges, the others finish before it raises.

    Args:
        config: What `load_config` returns, or a name that it takes.
        workdir: The folder for the run folders `seed_0` and so on.
        seeds: The seeds, in the order of the results.
        callbacks: As for `train`. `StopTraining` ends only the seed whose row it answers.
        overwrite: As for `train`.
        save_on_signal: As for `train`.
        profile: As for `train`, into the folder of the first seed that trains.

    Example:
        first, second = caem_jax.train_seeds("demo", "runs/two", [0, 1])
    """
    parent = SeedsFolder(workdir)
    folders = parent.run_folders(seeds)
    train_runs(_trainable(config), folders, RunOptions(callbacks, save_on_signal, overwrite, profile), parent)
    return [Result.of_run(folder) for folder in folders.values()]


class Sweep(list[Result]):
    """The `Result` of each run that a sweep trained.

    Attributes:
        folders: The folders of all its runs, in the order that `index` counts.
        cross_validation: With `folds`, each "setting" with its "n" and, under "seeds", each seed's scores.
        report: With `report`, the report's folder, its tables and its warnings.
    """

    folders: list[files.Path]
    cross_validation: list[dict[str, Any]] | None = None
    report: tuple[str, list[Any], list[str]] | None = None


def sweep(
    config: str,
    workdir: files.PathLike,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    study: str | None = None,
    folds: int | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    overrides: Mapping[str, Any] | None = None,
    index: int | None = None,
    together: bool | None = None,
    dry_run: bool = False,
    report: bool = False,
    callbacks: Sequence[Callback] = (),
    overwrite: bool = False,
    save_on_signal: bool = False,
) -> Sweep:
    """Trains every combination of a grid, or a study, over seeds. Finished runs are only read.

    Args:
        config: A config's name or file, with its variants.
        workdir: The folder for all runs. Studies that share it share their common runs.
        grid: The values to try by key, as in {"tca.probability": [0, 0.5]}.
        study: One of the paper's studies or of ours, such as "modules". Each arm gets every combination of `grid`.
        folds: Cross-validates over this many folds of train and val, and scores no test split.
        seeds: The seeds of each setting.
        overrides: Config keys for all runs.
        index: Trains only this one of the runs.
        together: Whether each setting's seeds train together. By default they do on an accelerator, if they fit.
        dry_run: Trains nothing, and only gives the `folders`.
        report: Ends a whole sweep without folds by writing its report into `workdir`/reports.
        callbacks: As for `train`.
        overwrite: As for `train`.
        save_on_signal: As for `train`.

    Example:
        done = caem_jax.sweep("demo:curves", "runs/sweep", grid={"model.dropout": [0.3, 0.6]}, folds=4, seeds=[0])
        print(done.cross_validation)
    """
    runs = plan_sweep(config, overrides or {}, workdir, study, grid or {}, folds, seeds)
    done = Sweep()
    done.folders = [run.folder.path for run in runs]
    if dry_run:
        return done
    if index is not None and not 0 <= index < len(runs):
        raise CaemError(f"This sweep has {len(runs)} runs. Give an {argument('index')} from 0 to {len(runs) - 1}.")
    output = None
    if report and index is None and not folds:
        output = f"{workdir}/reports/{done.folders[-1].parts[-3]}-{study or 'grid'}"
        claim(output, REPORT, runs[0].settings.input_paths(), overwrite)
    chosen = runs if index is None else [runs[index]]
    train_sweep(chosen, together, RunOptions(callbacks, save_on_signal, overwrite))
    done.extend(Result.of_run(run.folder.path) for run in chosen)
    if folds and index is None:
        done.cross_validation = cross_validated(runs)
    if output and devices.is_first_process():
        from caem_jax.evaluation.report.page import write_report

        done.report = (output, *write_report(done.folders, output, overwrite=overwrite))
    return done
