"""The commands `train`, `check`, `prepare` and `sweep`."""

import csv
import os
from typing import Any

import caem_jax
from caem_jax import files
from caem_jax.commands.arguments import CLUSTER, CONFIG, JSON, OVERWRITE, Arguments, Change, Flag, command
from caem_jax.commands.process import start_jax
from caem_jax.commands.scoring import print_report
from caem_jax.errors import CaemError, Diverged
from caem_jax.evaluation.summary import folds_summary, seeds_summary
from caem_jax.readers.annotations import read_annotations
from caem_jax.storage.outputs import REPORT, claim
from caem_jax.training.studies import STUDIES


@command(
    "train",
    CONFIG,
    Flag(
        "seeds", "Train these seeds together, as in 0,1,2, into WORKDIR/seed_0 and so on. For one, use --config.seed."
    ),
    Change("profile", least=0),
    OVERWRITE,
    *CLUSTER,
)
def train(args: Arguments) -> None:
    """Prepares data, trains or resumes, and scores the chosen checkpoint."""
    config = args.config()
    if args.flags.seeds is not None and "seed" in args.overrides:
        raise CaemError("--seeds and --config.seed both choose the seed. Give one of them.")
    from caem_jax.api.training import default_workdir

    workdir = args.flags.workdir or default_workdir(config.name)
    given = args.values("seeds", config=config, workdir=workdir, save_on_signal=True)
    if args.flags.seeds is not None:
        return _train_seeds(args, given)
    is_demo = config.data.benchmark == "demo"
    if is_demo:
        claim(f"{workdir}/report", REPORT, overwrite=args.flags.overwrite)
    prints = start_jax(args, trains=True)
    result = caem_jax.train(**given)
    if prints:
        print(f"{result}\n\nRun folder: {workdir}")
    if prints and is_demo:
        _show_off_the_demo(workdir, args.flags.overwrite)


def _train_seeds(args: Arguments, given: dict[str, Any]) -> None:
    seeds = args.seeds()
    prints = start_jax(args, trains=True)

    def show(finished: Any) -> None:
        if prints and finished:
            print(seeds_summary(finished))
            folders = (os.path.join(given["workdir"], f"seed_{run['seed']}") for run in finished)
            print("\nRun folders: " + ", ".join(folders))

    try:
        results = caem_jax.train_seeds(**given, seeds=seeds)
    except Diverged as error:
        show(error.finished)
        raise
    show([result.metrics for result in results])


def _show_off_the_demo(workdir: str, overwrite: bool) -> None:
    """Ends with a report, and one answered query."""
    from caem_jax.storage.run_folder import RunFolder

    run = RunFolder(workdir)
    caem_jax.write_report(run.path, run.path / "report", overwrite=overwrite)
    print(f"Report: {workdir}/report/index.html")
    query = read_annotations(run.truth(list(run.metrics()["splits"])[-1])).queries[0]
    features = ",".join(map(str, run.settings().data.feature_paths()))
    (answer,) = caem_jax.predict(
        query.sentence, model=run.path, features=features, video_id=query.video, duration=query.duration
    )
    best = answer.moments[0]
    start, end = query.windows[0]
    print(f'\nQuery:  "{query.sentence}" in {query.video} ({query.duration:.1f} s)')
    print(f"Answer: {best.start:.1f} to {best.end:.1f} s, score {best.score:.2f} (truth: {start:.1f} to {end:.1f} s)")


@command("check", CONFIG, JSON)
def check(args: Arguments) -> None:
    """Reports on the data without training."""
    from caem_jax.data.check import describe_check

    start_jax()
    args.show(caem_jax.check(args.config()), describe_check)


@command("prepare", CONFIG)
def prepare(args: Arguments) -> None:
    """Builds the TFDS data set."""
    start_jax()
    print(caem_jax.prepare(args.config()))


@command(
    "sweep",
    CONFIG,
    Change("workdir", default="runs/sweep"),
    Change("study", choices=STUDIES),
    Flag("grid", "A key and its values, as in train.learning_rate=1e-3,3e-3. Repeat it for more keys.", list),
    Change("folds", least=2),
    Flag("seeds", "The seeds, joined by commas.", default="0,1,2"),
    Flag("index", "Run only this run of --list, as one task of a Slurm array.", int, least=0),
    Flag("list", "List the runs, and train nothing.", bool, False),
    OVERWRITE,
    *CLUSTER,
    without=["dry_run", "report"],
)
def sweep(args: Arguments) -> None:
    """Runs a study or a grid over seeds, or cross-validates it."""
    flags = args.flags
    if not (flags.study or flags.grid or flags.folds):
        raise CaemError("sweep needs --study, --grid or --folds. See `caem sweep --help`.")
    given = args.values("list", grid=_parse_grid(flags.grid or []), seeds=args.seeds())
    prints = flags.list or start_jax(args, trains=True)
    done = caem_jax.sweep(**given, overrides=args.overrides, dry_run=flags.list, report=True, save_on_signal=True)
    for index, folder in enumerate(done.folders if flags.list else ()):
        print(f"{index}\t{'finished' if files.Path(folder, 'metrics.json').exists() else 'to do'}\t{folder}")
    if done.report:
        print_report(*done.report)
    if done.cross_validation and prints:
        print(folds_summary(done.cross_validation))


def _parse_grid(axes: list[str]) -> dict[str, list[str]]:
    grid = {}
    for axis in axes:
        name, _, values = axis.removeprefix("config.").partition("=")
        if not values or name in grid:
            raise CaemError(f"--grid takes each key once, with its values, as in tca.probability=0,0.5, not {axis!r}.")
        grid[name] = next(csv.reader([values], skipinitialspace=True))
    return grid
