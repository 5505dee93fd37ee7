"""The `predict` command."""

from typing import TYPE_CHECKING, Any

from caem_jax import files
from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.errors import CaemError
from caem_jax.readers.features import Features
from caem_jax.readers.query_list import read_queries
from caem_jax.storage.output_kinds import PICTURE

if TYPE_CHECKING:
    from caem_jax.inference.grounder import EncodedVideo, Grounder
    from caem_jax.inference.zero_shot import ZeroShot


def define(parser: Parser) -> None:
    parser.text("model", "A run folder or a model folder. Without one, the answer is zero-shot.")
    parser.text(
        "encoder", "Without --model: a CLIP or SigLIP model. The default is the features' own, or that of `search`."
    )
    parser.positive("moment_seconds", "Without --model: how long a typical moment lasts. The default is 8.")
    parser.text("query", "The sentence to find.")
    parser.text("queries", "A file of sentences, in place of --query.")
    parser.text("features", "The video's features: a file, or several streams joined by commas.")
    parser.text("video_id", "Which video, where --features holds several.")
    parser.positive("duration", "The video's length in seconds, unless --features stores it.")
    parser.text("video", "A video file, for zero-shot or for a model trained on the output of `extract`.")
    parser.integer("top_k", "How many moments to give.", 5)
    parser.positive("window", "Search a long video in overlapping windows of this many seconds.")
    parser.text("plot", "Draw the timeline into this PNG, PDF or SVG file.")
    parser.overrides()
    parser.encoding()
    parser.overwrite()
    parser.json()


def run(args: Arguments) -> None:
    flags = args.flags
    if (flags.query is None) == (flags.queries is None) or (flags.features is None) == (flags.video is None):
        raise CaemError("predict needs one of --query and --queries, and one of --features and --video.")
    if flags.plot and not flags.plot.lower().endswith((".png", ".pdf", ".svg")):
        raise CaemError(f"--plot must end in .png, .pdf or .svg, unlike {flags.plot!r}.")
    if flags.model and (flags.encoder or flags.moment_seconds):
        raise CaemError("--encoder and --moment_seconds are for zero-shot. Leave them out, or leave out --model.")
    if not flags.model and (flags.window or args.overrides):
        raise CaemError("--window and config keys go with --model. Zero-shot searches a video of any length whole.")
    inputs = [flags.model, flags.queries, flags.video, *files.path_list(flags.features or "")]
    if flags.plot:
        args.claim(flags.plot, PICTURE, inputs)
    queries = [flags.query] if flags.queries is None else read_queries(flags.queries, flags.encoding)
    process.start_jax()
    grounder, video = _with_model(args) if flags.model else _zero_shot(args)
    answers = grounder.ground_many(video, queries, top_k=flags.top_k)
    results = [
        {"query": query, "moments": [m._asdict() for m in found]} for query, found in zip(queries, answers, strict=True)
    ]
    if flags.plot:
        from caem_jax.report.timeline import plot_answers

        plot_answers(flags.plot, queries, answers, video.duration, flags.video)
    args.show(results if flags.queries else results[0]["moments"], lambda _: "\n\n".join(map(_describe, results)))


def _with_model(args: Arguments) -> tuple["Grounder", "EncodedVideo"]:
    from caem_jax.data.corpus import CorpusSettings
    from caem_jax.inference.grounder import Grounder

    flags = args.flags
    grounder = Grounder.load(flags.model, overrides=args.overrides)
    if flags.video:
        return grounder, grounder.encode_file(flags.video, window=flags.window)
    stored = CorpusSettings.of(grounder.config)
    paths = files.path_list(flags.features)
    with Features(paths, arrays=stored.feature_arrays, transpose=stored.transpose_features) as features:
        return grounder, grounder.encode(*_one_video(features, args), window=flags.window, source=features.location)


def _zero_shot(args: Arguments) -> tuple["ZeroShot", "EncodedVideo"]:
    from caem_jax.inference.zero_shot import ZeroShot
    from caem_jax.search import DEFAULT_ENCODER

    flags = args.flags
    length = {"moment_seconds": flags.moment_seconds} if flags.moment_seconds else {}
    if flags.video:
        if not files.absolute(flags.video).is_file():  # before a long download
            raise CaemError(f"There is no video file {flags.video}. For a folder of videos, use `caem search`.")
        grounder = ZeroShot(flags.encoder or DEFAULT_ENCODER, **length)
        return grounder, grounder.encode_file(flags.video)
    with Features(files.path_list(flags.features)) as features:
        made_by, video = features.extractor or {}, _one_video(features, args)
    if not (flags.encoder or made_by):
        raise CaemError(f"{features.location} does not say which model made it. Give that as --encoder, or a --model.")
    grounder = ZeroShot(flags.encoder or made_by["model"], revision=made_by.get("revision"), **length)
    return grounder, grounder.encode(*video, source=features.location)


def _one_video(features: Features, args: Arguments) -> tuple[Any, float]:
    flags = args.flags
    rows = features.read(flags.video_id) if flags.video_id else features.read_only_video()
    duration = flags.duration or features.duration(flags.video_id or features.videos[0])
    if duration is None:
        raise CaemError(f"{features.location} does not say how long the video is. Give --duration in seconds.")
    return rows, duration


def _describe(result: dict[str, Any]) -> str:
    lines = ("{start:9.2f} {end:9.2f} {score:7.3f}".format(**moment) for moment in result["moments"])
    return "\n".join([result["query"], f"{'start':>9} {'end':>9} {'score':>7}", *lines])
