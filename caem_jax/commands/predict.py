"""The `predict` command."""

from typing import TYPE_CHECKING, Any

from caem_jax import files
from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.errors import CaemError
from caem_jax.readers.features import Features
from caem_jax.readers.query_list import read_queries

if TYPE_CHECKING:
    from caem_jax.inference.grounder import EncodedVideo, Grounder


def define(parser: Parser) -> None:
    parser.model()
    parser.text("query", "The sentence to find.")
    parser.text("queries", "A file of sentences, in place of --query.")
    parser.text("features", "The video's features: a file, or several streams joined by commas.")
    parser.text("video_id", "Which video, where --features holds several.")
    parser.positive("duration", "The video's length in seconds, unless --features stores it.")
    parser.text("video", "A video file, for a model trained on the output of `extract`.")
    parser.integer("top_k", "How many moments to give.", 5)
    parser.positive("window", "Search a long video in overlapping windows of this many seconds.")
    parser.text("plot", "Draw the timeline into this PNG, PDF or SVG file.")
    parser.overrides()
    parser.json()


def run(args: Arguments) -> None:
    flags = args.flags
    if (flags.query is None) == (flags.queries is None) or (flags.features is None) == (flags.video is None):
        raise CaemError("predict needs one of --query and --queries, and one of --features and --video.")
    if flags.plot and not flags.plot.lower().endswith((".png", ".pdf", ".svg")):
        raise CaemError(f"--plot must end in .png, .pdf or .svg, unlike {flags.plot!r}.")
    queries = [flags.query] if flags.queries is None else read_queries(flags.queries)
    process.start_jax()
    from caem_jax.inference.grounder import Grounder, with_inference_overrides
    from caem_jax.storage.model_folder import load_model

    grounder = Grounder(with_inference_overrides(load_model(flags.model), args.overrides))
    video = grounder.encode_file(flags.video, window=flags.window) if flags.video else _from_features(grounder, args)
    answers = grounder.ground_many(video, queries, top_k=flags.top_k)
    results = [
        {"query": query, "moments": [m._asdict() for m in found]} for query, found in zip(queries, answers, strict=True)
    ]
    if flags.plot:
        from caem_jax.report.timeline import plot_answers

        plot_answers(flags.plot, queries, answers, video.duration, flags.video)
    args.show(results if flags.queries else results[0]["moments"], lambda _: "\n\n".join(map(_describe, results)))


def _from_features(grounder: "Grounder", args: Arguments) -> "EncodedVideo":
    flags = args.flags
    with Features(files.path_list(flags.features)) as features:
        rows = features.read(flags.video_id) if flags.video_id else features.read_only_video()
        duration = flags.duration or features.duration(flags.video_id or features.videos[0])
        if duration is None:
            raise CaemError(f"{features.location} does not say how long the video is. Give --duration in seconds.")
        return grounder.encode(rows, duration, window=flags.window, source=features.location)


def _describe(result: dict[str, Any]) -> str:
    lines = ("{start:9.2f} {end:9.2f} {score:7.3f}".format(**moment) for moment in result["moments"])
    return "\n".join([result["query"], f"{'start':>9} {'end':>9} {'score':>7}", *lines])
