"""The commands `evaluate`, `predict`, `export` and `import`."""

from typing import Any

import caem_jax
from caem_jax.commands.arguments import (
    CLUSTER,
    CONFIG,
    ENCODING,
    JSON,
    OVERWRITE,
    Arguments,
    choice,
    command,
    integer,
    positive,
    switch,
    text,
)
from caem_jax.commands.process import start_jax
from caem_jax.commands.scoring import RULES, paths_in
from caem_jax.evaluation.summary import run_summary
from caem_jax.storage.outputs import EXPORTS


@command(
    text("model", "A run folder, a model folder or hf://OWNER/NAME."),
    switch("zero_shot", "Score the rule that needs no labels, on the data of --config, in place of a model."),
    text("config", "With --zero_shot: FILE.py or a name such as charades_cd."),
    text("split", "Splits joined by commas. The default is every test split, and val if none has labels.", ""),
    text("output", "A folder for metrics.json and predictions/. By default nothing is written."),
    positive("shift", "DCM's test: put this many seconds of noise in front of each test video."),
    integer("among", "Hide each test video among others of its split, so that there are this many in a row.", 1),
    *RULES,
    OVERWRITE,
    JSON,
    *CLUSTER,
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


@command(
    text("model", "A run folder, a model folder or hf://OWNER/NAME. Without one, the answer is zero-shot."),
    text("encoder", "Without --model: a CLIP or SigLIP model. The default is the features' own, or that of `search`."),
    positive("moment_seconds", "Without --model, a hint: how long a typical moment lasts."),
    text("query", "The sentence to find."),
    text("queries", "A file of sentences, in place of --query."),
    text("features", "The video's features: a file, or several streams joined by commas."),
    text("video_id", "Which video, where --features holds several."),
    positive("duration", "The video's length in seconds, unless --features stores it."),
    text("video", "A video file, for zero-shot or for a model trained on the output of `extract`."),
    integer("top_k", "How many moments to give.", 5),
    positive("window", "Search in overlapping windows of this many seconds. By default the model chooses them."),
    text("plot", "Draw the timeline into this PNG, PDF or SVG file."),
    ENCODING,
    OVERWRITE,
    JSON,
    takes_keys=True,
)
def predict(args: Arguments) -> None:
    """Ranks the moments of a video for a query."""
    start_jax()
    answers = caem_jax.predict(**args.values(), overrides=args.overrides)
    listed = [{"query": query, "moments": [moment._asdict() for moment in moments]} for query, moments in answers]
    args.show(listed if args.flags.queries else listed[0]["moments"], lambda _: "\n\n".join(map(_describe, listed)))


def _describe(answer: dict[str, Any]) -> str:
    lines = ("{start:9.2f} {end:9.2f} {score:7.3f}".format(**moment) for moment in answer["moments"])
    return "\n".join([answer["query"], f"{'start':>9} {'end':>9} {'score':>7}", *lines])


@command(
    text("model", "A run folder, a model folder or hf://OWNER/NAME.", required=True),
    text("output", "The folder or file to write.", required=True),
    choice("format", "What to write; see docs/files.md.", EXPORTS, "model"),
    integer("step", "Take this checkpoint of a run, instead of the one chosen on val."),
    text("split", "For analysis: the split. The default is the last test split."),
    switch("counterfactuals", "For analysis: add what both branches make of TCA's edits."),
    OVERWRITE,
    takes_keys=True,
)
def export(args: Arguments) -> None:
    """Writes a model for use or analysis elsewhere."""
    start_jax()
    caem_jax.export(**args.values(), overrides=args.overrides)
    print(args.flags.output)


@command(
    text("checkpoint", "The authors' state dict, as torch.save wrote it.", required=True),
    CONFIG,
    text("output", "The model folder to write.", required=True),
    OVERWRITE,
)
def import_(args: Arguments) -> None:
    """Turns the authors' PyTorch state dict into a model folder."""
    start_jax()
    caem_jax.import_checkpoint(**args.values(config=args.config()))
    print(args.flags.output)
