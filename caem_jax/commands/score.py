"""The `score` command."""

from collections.abc import Iterable
from typing import Any

from caem_jax import files
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.evaluation.scoring import describe_scores, score_report
from caem_jax.readers.units import CHOICES


def define(parser: Parser) -> None:
    parser.text("annotations", "The file of one split.", required=True)
    parser.texts("predictions", "A file of predictions. Give two for their paired difference.", required=True)
    parser.texts("against", "A second system's files, one for each seed. --predictions are then the first's seeds.")
    parser.text("split", "The rows to score, if the annotations have a split column.", "")
    define_reading(parser)
    parser.switch("inclusive", "An IoU equal to the threshold is a hit.")
    parser.switch("clip", "Clip truth and predictions to the video, and drop unusable rows.", default=True)
    parser.json()
    parser.positional("[SECOND_PREDICTIONS]")


def define_reading(parser: Parser) -> None:
    """The flags that `score` and `report` share."""
    parser.text("train", "The training annotations, for a bias audit.")
    parser.texts("durations", "A table of videos' durations, if the annotations have none.")
    parser.text(
        "fields", "Where each value lies in the annotations, as in video=vid,query=desc,start=ts[0],end=ts[1].", ""
    )
    parser.text("unit", f"The unit of the annotations' times: {CHOICES}.", "")
    parser.text("prediction_fields", "As --fields, for the predictions, as in qid=id,predicted=answer.", "")
    parser.text("prediction_unit", "As --unit, for the predictions.", "")
    parser.encoding()


def reading_options(args: Arguments) -> dict[str, Any]:
    names = ("train", "fields", "unit", "prediction_fields", "prediction_unit", "encoding")
    return {name: args.flags[name].value for name in names} | {"durations": listed_paths(args.flags.durations)}


def listed_paths(values: Iterable[str] | None) -> list[files.Path]:
    return [path for value in values or () for path in files.path_list(value)]


def run(args: Arguments) -> None:
    flags = args.flags
    report = score_report(
        flags.annotations,
        listed_paths([*flags.predictions, *args.positional]),
        against=listed_paths(flags.against),
        inclusive=flags.inclusive,
        clip=flags.clip,
        split=flags.split,
        **reading_options(args),
    )
    args.show(report, describe_scores)
