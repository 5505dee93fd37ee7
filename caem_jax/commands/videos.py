"""The commands `index`, `search`, `serve` and `extract`."""

import contextlib
from typing import Any

import caem_jax
from caem_jax.commands.arguments import CLUSTER, JSON, OVERWRITE, Arguments, Change, Flag, command
from caem_jax.commands.process import start_jax
from caem_jax.errors import CaemError, Terminated, aligned, printable, some_of
from caem_jax.readers.annotations import read_queries
from caem_jax.storage.outputs import refuse_inputs

_MOST_SHOWN = 100  # characters of what is said
_DTYPE = Flag(
    "dtype",
    "The frames' arithmetic. auto is bfloat16 where the hardware has it.",
    default="auto",
    choices=("auto", "float32", "bfloat16"),
)
_IN = Change("in", choices=("picture", "speech"))
_LIBRARY = (Change("include", kind=list), Change("exclude", kind=list), _DTYPE)


def _with_library(args: Arguments, *but: str) -> dict[str, Any]:
    values = args.values(*but, dtype=None if args.flags.dtype == "auto" else args.flags.dtype)
    return {"in_" if name == "in" else name: value for name, value in values.items()}


@command("index_videos", *_LIBRARY, JSON, *CLUSTER)
def index(args: Arguments) -> None:
    """Brings the index of a folder of videos up to date, with no query."""
    prints = start_jax(args)
    update = caem_jax.index_videos(**_with_library(args))
    counts = f"{len(update.encoded)} encoded, {len(update.kept)} already there or copies, {len(update.broken)} skipped"
    if prints:
        args.show(vars(update), lambda _: f"{printable(args.flags.videos)}: {counts}")


@command(
    "search_videos",
    Flag("queries", "A file of sentences, in place of the one."),
    Flag("encoding", "The encoding of --queries, where it is not UTF and the guess is wrong.", default=""),
    Change("image", help="A picture to look for, in place of the sentence."),
    _IN,
    *_LIBRARY,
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
    names = ["video", "start", "end", "score", "confident", "unseen", "copies", "source"]
    if match.text is not None:
        names += ["text", "track"]
    return {name: getattr(match, name) for name in names}


def _describe(answers: dict[str, list[Any]]) -> str:
    from caem_jax.search import CAUTION, NO_LEVEL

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
    if any(match.source == "speech" or match.unseen for match in matches):
        sources = ["source", *(_source(match) for match in matches)]
        lines = [f"{line}  {source}" for line, source in zip(lines, sources, strict=True)]
    return "\n".join(lines)


def _source(match: Any) -> str:
    if match.unseen:
        return f"{match.source}, unseen: {_printable(', '.join(match.unseen))}"
    if match.text is None:
        return match.source
    words = match.text if len(match.text) <= _MOST_SHOWN else f"{match.text[:_MOST_SHOWN]}…"
    return f"{match.source}: " + "".join(sign for sign in words if sign.isprintable())


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)  # It must not steer the terminal.


@command("serve", Change("port", least=0), *_LIBRARY)
def serve(args: Arguments) -> None:
    """Opens a page to search, watch and label a folder of videos, and to train on the labels."""
    start_jax()
    with contextlib.suppress(KeyboardInterrupt, Terminated):  # A signal is how a server ends.
        caem_jax.serve(**_with_library(args))


@command("extract", _IN, _DTYPE, OVERWRITE, *CLUSTER)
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
