"""The commands `evaluate`, `predict`, `export` and `import`."""

from typing import Any

import caem_jax
from caem_jax.commands.arguments import CLUSTER, CONFIG, JSON, OVERWRITE, Arguments, Change, Flag, command
from caem_jax.commands.process import start_jax
from caem_jax.commands.scoring import paths_in
from caem_jax.evaluation.summary import run_summary
from caem_jax.storage.outputs import EXPORTS


@command(
    "evaluate",
    Flag("split", "Splits joined by commas. The default is every test split, and val if none has labels.", default=""),
    Change("config", help="With --zero_shot: FILE.py or a name such as charades_cd."),
    Change("shift", default=None),
    OVERWRITE,
    JSON,
    *CLUSTER,
    without=["splits"],
    takes_keys=True,
)
def evaluate(args: Arguments) -> None:
    """Scores a trained model, also on other data, or zero-shot."""
    prints = start_jax(args)
    splits = [split for split in args.flags.split.split(",") if split]
    given = args.values("split", shift=args.flags.shift or 0.0, absent=paths_in(args.flags.absent))
    result = caem_jax.evaluate(**given, splits=splits, overrides=args.overrides)
    if prints:
        args.show(result.metrics, run_summary)


@command("predict", OVERWRITE, JSON, takes_keys=True)
def predict(args: Arguments) -> None:
    """Ranks the moments of a video for a query."""
    start_jax()
    answers = caem_jax.predict(**args.values(), overrides=args.overrides)
    listed = [{"query": query, "moments": [moment._asdict() for moment in moments]} for query, moments in answers]
    args.show(listed if args.flags.queries else listed[0]["moments"], lambda _: "\n\n".join(map(_describe, listed)))


def _describe(answer: dict[str, Any]) -> str:
    lines = ("{start:9.2f} {end:9.2f} {score:7.3f}".format(**moment) for moment in answer["moments"])
    return "\n".join([answer["query"], f"{'start':>9} {'end':>9} {'score':>7}", *lines])


@command("export", Change("format", choices=EXPORTS), OVERWRITE, takes_keys=True)
def export(args: Arguments) -> None:
    """Writes a model for use or analysis elsewhere."""
    start_jax()
    caem_jax.export(**args.values(), overrides=args.overrides)
    print(args.flags.output)


@command("import_checkpoint", CONFIG, OVERWRITE)
def import_(args: Arguments) -> None:
    """Turns the authors' PyTorch state dict into a model folder."""
    start_jax()
    caem_jax.import_checkpoint(**args.values(config=args.config()))
    print(args.flags.output)
