"""The `score` command."""

from caem_jax import files
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.errors import CaemError
from caem_jax.evaluation.scoring import describe_scores, score_report
from caem_jax.readers.annotations import read_annotations


def define(parser: Parser) -> None:
    parser.text("annotations", "The file of one split.", required=True)
    parser.texts("predictions", "A file of predictions. Give two for their paired difference.", required=True)
    parser.texts("durations", "A table of videos' durations, if the annotations have none.")
    parser.switch("inclusive", "An IoU equal to the threshold is a hit.")
    parser.switch("clip", "Clip truth and predictions to the video, and drop unusable rows.", default=True)
    parser.json()
    parser.positional("[SECOND_PREDICTIONS]")


def run(args: Arguments) -> None:
    flags = args.flags
    paths = [path for value in (*flags.predictions, *args.positional) for path in files.path_list(value)]
    if not 1 <= len(paths) <= 2:
        raise CaemError(
            f"score takes one file of predictions, or two to compare, not {len(paths)}. Use `report` for more."
        )
    durations = [path for value in flags.durations or () for path in files.path_list(value)]
    annotations = read_annotations(flags.annotations, clip=flags.clip, duration_files=durations)
    args.show(score_report(annotations, paths, inclusive=flags.inclusive, clip=flags.clip), describe_scores)
