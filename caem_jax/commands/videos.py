"""The commands `index`, `search`, `serve` and `extract`."""

import contextlib
from typing import Any

import caem_jax
from caem_jax.commands.arguments import (
    CLUSTER,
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
    texts,
)
from caem_jax.commands.process import start_jax
from caem_jax.encoders import DEFAULT_ENCODER, DEFAULT_SPEECH_ENCODER, DEFAULT_TRANSCRIBER
from caem_jax.errors import CaemError, Terminated, aligned, printable, some_of
from caem_jax.readers.annotations import read_queries
from caem_jax.search import CAUTION, NO_LEVEL, SOURCES
from caem_jax.storage.outputs import refuse_inputs
from caem_jax.web import DEFAULT_LABELS, TOKEN_VARIABLE

_MOST_SHOWN = 100  # characters of what is said
_DTYPE = choice(
    "dtype",
    "The frames' arithmetic. auto is bfloat16 where the hardware has it.",
    ("auto", "float32", "bfloat16"),
    "auto",
)
_SPEECH = (
    text("speech_encoder", f"The sentence encoder of subtitles and transcripts. By default {DEFAULT_SPEECH_ENCODER}."),
    switch("transcribe", "Also transcribe the videos that have sound and no subtitles."),
    text("transcriber", f"The Whisper model, by hub name or folder. By default {DEFAULT_TRANSCRIBER}."),
    text("language", "The language that is spoken, as in de, where its detection is wrong."),
    text("subtitle_encoding", "The encoding of subtitles that are not UTF, as in iso-8859-2. The index keeps it."),
)
_LIBRARY = (
    text("videos", "The folder of videos, with its subfolders, or one video. It is never written to.", required=True),
    texts("include", "Only videos whose path, name or folder fits this glob, as in day1 or *.mov. It may be repeated."),
    texts("exclude", "Leave out videos whose path, name or folder fits this glob. It may be repeated."),
    text("after", "Only videos from this date on, as in 2024-05-31. It is that of the recording, else of the file."),
    text("before", "Only videos from before this date."),
    text("model", "A run folder, a model folder or hf://OWNER/NAME that ranks the moments. Without one: zero-shot."),
    text("encoder", f"A CLIP, SigLIP or SigLIP 2 model, by hub name or folder. By default {DEFAULT_ENCODER}."),
    positive("fps", "Frames encoded for each second of video. By default 1."),
    text("index", "The index's folder. By default it lies in your cache folder."),
    switch("skip_still", "Do not encode a frame again while the picture is still, as on a fixed camera.", None),
    _DTYPE,
    *_SPEECH,
)


def _with_library(args: Arguments, *but: str) -> dict[str, Any]:
    values = args.values(*but, dtype=None if args.flags.dtype == "auto" else args.flags.dtype)
    return {"in_" if name == "in" else name: value for name, value in values.items()}


@command(*_LIBRARY, switch("quick", "End after the sparse first pass."), JSON, *CLUSTER)
def index(args: Arguments) -> None:
    """Brings the index of a folder of videos up to date, with no query."""
    prints = start_jax(args)
    update = caem_jax.index_videos(**_with_library(args))
    counts = f"{len(update.encoded)} encoded, {len(update.kept)} already there or copies, {len(update.broken)} skipped"
    if prints:
        args.show(vars(update), lambda _: f"{printable(args.flags.videos)}: {counts}")


@command(
    *_LIBRARY,
    text("queries", "A file of sentences, in place of the one."),
    text("image", "A picture to look for, in place of the sentence."),
    choice("in", "Search only the picture, or only what is said. By default both.", SOURCES),
    integer("top_k", "How many moments to give.", 10),
    integer("per_video", "How many of them one video may have. By default up to 3, unless others have no match."),
    switch("all", "Give every confident moment and no other, with no cap for the list or for a video."),
    switch("quick", "Answer after a first pass of one frame in 8 seconds, without waiting for the whole index."),
    positive("length", "A hint: the seconds that such a moment typically lasts."),
    text("clips", "Write each moment as an MP4 file into this folder."),
    text("output", "Write the moments into this file: .csv, .vtt, or a timeline in .otio, .edl or .fcpxml."),
    ENCODING,
    OVERWRITE,
    JSON,
    positional='"SENTENCE"',
)
def search(args: Arguments) -> None:
    """Finds the moments that a sentence describes in the picture or the speech of videos; needs no labels."""
    flags = args.flags
    if bool(args.positional) + (flags.queries is not None) + (flags.image is not None) != 1:
        raise CaemError(
            'search needs one sentence, as in `caem search "a car turns" --videos=FOLDER`, or --queries, or --image.'
        )
    if flags.output:
        refuse_inputs([flags.output], [flags.queries, flags.image])
    queries = read_queries(flags.queries, flags.encoding) if flags.queries else [" ".join(args.positional)]
    start_jax()
    answers = caem_jax.search_videos(None if flags.image else queries, **_with_library(args, "queries", "encoding"))
    asked = answers if flags.image else queries
    listed = [{"query": query, "moments": [_as_json(match) for match in answers[query]]} for query in asked]
    args.show(listed if flags.queries else listed[0]["moments"], lambda _: _describe(answers))


def _as_json(match: Any) -> dict[str, Any]:
    names = ["video", "start", "end", "score", "confident", "copies", "source"] + ["text", "track"] * (
        match.text is not None
    )
    return {name: getattr(match, name) for name in names}


def _describe(answers: dict[str, list[Any]]) -> str:
    blocks = []
    for query, matches in answers.items():
        leading = [match for match in matches if match.confident is not False]
        closest = [match for match in matches if match.confident is False]
        lines = [_printable(query), _table(leading) if leading else "Nothing matches well."]
        if closest:
            lines += ["", "These are only the closest:", _table(closest)]
        copies = {_printable(match.video): some_of(map(_printable, match.copies)) for match in matches if match.copies}
        lines += [f"{video} is also at {places}." for video, places in copies.items()]
        blocks.append("\n".join(lines))
    cannot_tell = any(match.confident is None for matches in answers.values() for match in matches)
    return "\n\n".join([*blocks, f"{NO_LEVEL}\n{CAUTION}" if cannot_tell else CAUTION])


def _table(matches: list[Any]) -> str:
    from caem_jax.search.results import clock

    rows = [["video", "start", "end", "score"]]
    for match in matches:
        rows.append([_printable(match.video), clock(match.start), clock(match.end), f"{match.score:.3f}"])
    lines = aligned(rows).splitlines()
    if any(match.source == "speech" for match in matches):
        sources = ["source", *(_source(match) for match in matches)]
        lines = [f"{line}  {source}" for line, source in zip(lines, sources, strict=True)]
    return "\n".join(lines)


def _source(match: Any) -> str:
    if match.text is None:
        return match.source
    words = match.text if len(match.text) <= _MOST_SHOWN else f"{match.text[:_MOST_SHOWN]}…"
    return f"{match.source}: " + "".join(sign for sign in words if sign.isprintable())


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)  # It must not steer the terminal.


@command(
    *_LIBRARY,
    text("labels", f"The CSV file of labels, new or existing. By default {DEFAULT_LABELS}. Models go beside it."),
    text("fields", "Which column of the labels holds what, as in query=label.", ""),
    text("unit", "The unit of the labels' times: seconds, ms, minutes or frames:RATE.", ""),
    ENCODING,
    integer("port", "The port to listen on. 0 takes any that is free.", 8000, least=0),
    text("host", f"The address to listen on. Every request needs a token: see {TOKEN_VARIABLE}.", "127.0.0.1"),
)
def serve(args: Arguments) -> None:
    """Opens a page to search, watch and label a folder of videos, and to train on the labels."""
    start_jax()
    with contextlib.suppress(KeyboardInterrupt, Terminated):  # A signal is how a server ends.
        caem_jax.serve(**_with_library(args))


@command(
    text("videos", "A folder of video files, with its subfolders.", required=True),
    text("output", "The HDF5 file to write. Videos that it already holds are kept.", required=True),
    text("encoder", f"A CLIP, SigLIP or SigLIP 2 model. By default the one that the output has, or {DEFAULT_ENCODER}."),
    positive("fps", "Feature rows a second. By default as many as the output has, or 1."),
    integer("batch_size", "Frames encoded at once. By default 8 on a CPU, and 32 for each accelerator."),
    _DTYPE,
    choice("in", "Write the rows of the picture, or those of what is said.", SOURCES, "picture"),
    *_SPEECH,
    text("index", "The folder of the index in which the rows are made. By default it lies in your cache folder."),
    OVERWRITE,
    *CLUSTER,
)
def extract(args: Arguments) -> None:
    """Encodes a folder of videos into one HDF5 file of features."""
    prints = start_jax(args)
    extracted, kept, broken = caem_jax.extract(**_with_library(args))
    if not prints:
        return
    print(
        f"{printable(args.flags.output)}: {len(extracted)} extracted, {len(kept)} already there, {len(broken)} broken"
    )
    if broken:
        print("Broken: " + some_of((printable(path.name) for path in broken), 20))
