"""The `search` command."""

import logging
from typing import TYPE_CHECKING, Any

from caem_jax import files
from caem_jax.columns import aligned
from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.errors import CaemError
from caem_jax.search import CAUTION, DEFAULT_ENCODER

if TYPE_CHECKING:
    from caem_jax.search.library import Match, VideoLibrary
    from caem_jax.search.results import Answers

logger = logging.getLogger(__name__)

DTYPES = ["auto", "float32", "bfloat16"]


def define_library(parser: Parser) -> None:
    """The flags that `open_library` reads."""
    parser.text("videos", "The folder of videos, with its subfolders. It is never written to.", required=True)
    parser.text("model", "A run folder or a model folder that ranks and trims the moments. Without one: zero-shot.")
    parser.text("encoder", f"A CLIP, SigLIP or SigLIP 2 model, by hub name or folder. By default {DEFAULT_ENCODER}.")
    parser.positive("fps", "Frames encoded for each second of video. By default 1.")
    parser.text("index", "The index's folder. By default it lies in your cache folder.")
    parser.switch("skip_still", "Do not encode a frame again while the picture is still, as on a fixed camera.", None)
    parser.choice("dtype", "The arithmetic for frames. auto is bfloat16 on an accelerator.", DTYPES)


def open_library(args: Arguments) -> "VideoLibrary":
    from caem_jax.search.library import VideoLibrary

    flags = args.flags
    return VideoLibrary(
        flags.videos,
        encoder=flags.encoder,
        fps=flags.fps,
        index=flags.index,
        model=flags.model,
        skip_still=flags.skip_still,
        dtype=None if flags.dtype == "auto" else flags.dtype,
    )


def define(parser: Parser) -> None:
    parser.positional('"SENTENCE"')
    define_library(parser)
    parser.text("queries", "A file of sentences, in place of the one.")
    parser.integer("top_k", "How many moments to give.", 10)
    parser.integer("per_video", "How many of them one video may have. By default up to 3, or more among few videos.")
    parser.positive("length", "The seconds that a moment typically lasts.", 8.0)
    parser.text("clips", "Write each moment as an MP4 file into this folder.")
    parser.text("output", "Write the moments into this CSV or WebVTT (.vtt) file.")
    parser.encoding()
    parser.overwrite()
    parser.json()


def run(args: Arguments) -> None:
    flags = args.flags
    if bool(args.positional) == (flags.queries is not None):
        raise CaemError('search needs one sentence, as in `caem search "a car turns" --videos=FOLDER`, or --queries.')
    process.start_jax()
    from caem_jax.readers.query_list import read_queries
    from caem_jax.search import clips, results

    queries = read_queries(flags.queries, flags.encoding) if flags.queries else [" ".join(args.positional)]
    _check(args, queries)
    library = open_library(args)
    _update(library)
    found = library.search_many(queries, flags.top_k, per_video=flags.per_video, length=flags.length)
    answers = dict(zip(queries, found, strict=True))
    if flags.output:
        results.write_results(flags.output, answers)
    if flags.clips:
        written = clips.write_clips(library, answers, files.absolute(flags.clips))
        logger.info("Wrote %d clip%s to %s.", written, "s" * (written != 1), flags.clips)
    listed = [{"query": query, "moments": [_as_json(match) for match in answers[query]]} for query in queries]
    args.show(listed if flags.queries else listed[0]["moments"], lambda _: _describe(answers))


def _check(args: Arguments, queries: list[str]) -> None:
    """Mistakes are refused before the encoder is downloaded."""
    from caem_jax.data.video_files import no_videos, videos_under
    from caem_jax.search import clips, results
    from caem_jax.search.library import refuse_inside, videos_folder
    from caem_jax.search.queries import check_queries

    flags = args.flags
    check_queries(queries)
    if not (names := videos_under(folder := videos_folder(flags.videos))):
        raise no_videos(folder)
    outputs = [(flags.output, results.kind_of(flags.output))] if flags.output else []
    if flags.output:
        refuse_inside(folder, flags.output, "--output")
    if flags.clips:
        refuse_inside(folder, flags.clips, "--clips")
        place = files.absolute(flags.clips)
        # The clips' names are not known yet, so a made-up one stands for them.
        outputs += [(path, clips.CLIP) for path in [*clips.in_the_way(place, queries), place / ".clip.mp4"]]
    if outputs:  # They lie outside the folder, where only a link can lead.
        linked = [folder / name for name in names if files.resolved(folder / name) != folder / name]
        for path, kind in outputs:
            args.claim(path, kind, [flags.queries, *linked])


def _update(library: "VideoLibrary") -> None:
    from tqdm import tqdm

    from caem_jax.search.indexing import Progress

    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with tqdm(total=1, bar_format=layout, delay=1, disable=None, leave=False, miniters=0) as bar:

        def show(progress: Progress) -> None:
            if progress.files_total and not (progress.files_done or progress.current):
                length = tqdm.format_interval(progress.seconds_total)
                logger.info("Indexing %d new or changed videos, which last %s.", progress.files_total, length)
            bar.set_description_str(f"Indexing {progress.files_done}/{progress.files_total}", refresh=False)
            if progress.seconds_left is not None:
                bar.set_postfix_str(f"{tqdm.format_interval(progress.seconds_left)} left", refresh=False)
            bar.update(min(progress.seconds_done / (progress.seconds_total or 1), 1) - bar.n)

        update = library.update(show)
    for problem in update.broken.values():
        logger.warning("Skipped: %s", problem)
    if update.busy:
        ready = len(library.videos())
        logger.warning("Another process is indexing this folder, so only its %d finished videos are searched.", ready)
    elif not library.videos():
        raise CaemError(f"None of the {len(update.broken)} videos in {library.folder} can be read. Check the files.")


def _as_json(match: "Match") -> dict[str, Any]:
    return {"video": match.video, "start": match.start, "end": match.end, "score": match.score}


def _describe(answers: "Answers") -> str:
    from caem_jax.search.results import clock

    blocks = []
    for query, matches in answers.items():
        # A file's name must not steer the terminal.
        names = [match.video if match.video.isprintable() else ascii(match.video) for match in matches]
        rows = [[name, clock(m.start), clock(m.end), f"{m.score:.3f}"] for name, m in zip(names, matches, strict=True)]
        blocks.append(f"{query}\n{aligned([['video', 'start', 'end', 'score'], *rows])}")
    return "\n\n".join([*blocks, CAUTION])
