"""Writes a search's results as a table, as WebVTT cues, or as clips in a folder that other files may share."""

import csv
import html
import io
import os
import posixpath
import re
from collections.abc import Mapping, Sequence

from tqdm import tqdm

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.readers.table import guarded, guarded_path
from caem_jax.search import CAUTION
from caem_jax.search.library import Match, VideoLibrary
from caem_jax.storage.outputs import Kind
from caem_jax.video import cut

Answers = Mapping[str, Sequence[Match]]
_COLUMNS = ["video", "start", "end", "query", "score", "checksum"]
_OPENING = f"WEBVTT\n\nNOTE {CAUTION}"
_CLOSING = "\n\nNOTE checksum "


def _with_checksum(rows: Sequence[list[str]]) -> list[list[str]]:
    """People correct results into labels, and the checksum in the first row tells such a file from ours."""
    return [_COLUMNS, *([*row, "" if place else files.digest(rows)] for place, row in enumerate(rows))]


def _is_table(path: files.Path) -> bool:
    table = list(csv.reader(io.StringIO(path.read_bytes().decode(), newline="")))
    return table == _with_checksum([row[:-1] for row in table[1:]])


def _is_cues(path: files.Path) -> bool:
    cues, _, checksum = path.read_text().rpartition(_CLOSING)
    return checksum.strip() == files.digest(cues)


TABLE = Kind("a table of results", _is_table)
CUES = Kind("a file of results", _is_cues)


def clock(seconds: float, decimals: int = 1) -> str:
    """A time as players show it, such as 1:02:03.4."""
    minutes, rest = divmod(round(seconds, decimals), 60)
    return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{rest:0{3 + decimals}.{decimals}f}"


def kind_of(path: files.PathLike) -> Kind:
    if not os.fspath(path).lower().endswith((".csv", ".vtt")):
        raise CaemError(f"Results are written to a file that ends in .csv or .vtt, unlike {path}.")
    return TABLE if os.fspath(path).lower().endswith(".csv") else CUES


def write_results(path: files.PathLike, answers: Answers) -> None:
    files.write_text(path, as_csv(answers) if kind_of(path) is TABLE else as_webvtt(answers))


def as_csv(answers: Answers) -> str:
    """The columns are those of a file of labels, with the score and a checksum beside them."""
    rows = []
    for query, matches in answers.items():
        for match in matches:
            video = guarded_path(match.video)
            words = guarded(query.strip())
            rows.append([video, f"{match.start:.3f}", f"{match.end:.3f}", words, f"{match.score:.4f}"])
    text = io.StringIO()
    csv.writer(text).writerows(_with_checksum(rows))
    return text.getvalue()


def as_webvtt(answers: Answers) -> str:
    """Cues in the order of time, as the format demands. Each names its video."""
    found = [(query, match) for query, matches in answers.items() for match in matches]
    blocks = [_OPENING]
    for query, match in sorted(found, key=lambda pair: pair[1].start):
        times = " --> ".join(clock(time, 3).zfill(12) for time in (match.start, match.end))
        lines = (html.escape(" ".join(line.split()), False) for line in (query, f"{match.video}, {match.score:.2f}"))
        blocks.append("\n".join([times, *lines]))
    cues = "\n\n".join(blocks)
    return f"{cues}{_CLOSING}{files.digest(cues)}\n"


_COMMENT = "Cut by caem search"
CLIP = Kind("a clip", lambda path: cut.comment_of(path).startswith(_COMMENT))


def clip_name(query: str, place: int | None, match: Match) -> str:
    """A file name that any system takes, and that sorts by query and then by place."""
    video = _plain(posixpath.splitext(posixpath.basename(match.video))[0])
    rank = f"{place:02}_" if place else ""
    return f"{_plain(query)}_{rank}{video}_{match.start:.1f}-{match.end:.1f}s.mp4"


def _plain(text: str) -> str:
    return "-".join(re.findall(r"\w+", text)).encode()[:60].decode(errors="ignore")


def in_the_way(folder: files.Path, queries: Sequence[str]) -> list[files.Path]:
    """The files with a name that a clip of these queries could get."""
    if folder.exists() and not folder.is_dir():
        raise CaemError(f"{folder} is a file. Give a folder as --clips.")
    pattern = re.compile(rf"({'|'.join(map(_plain, queries))})_\d\d+_.*_[\d.]+-[\d.]+s\.mp4")
    return [path for path in folder.glob("*.mp4") if pattern.fullmatch(path.name)]


def write_clips(library: VideoLibrary, answers: Answers, folder: files.Path) -> int:
    """Returns how many it wrote. Clips that an earlier search of this folder for the same query wrote are removed."""
    comments = {query: f"{_COMMENT} {files.digest([os.fspath(library.folder), query])}" for query in answers}
    named = {
        folder / clip_name(query, place, match): (match, comments[query])
        for query, matches in answers.items()
        for place, match in enumerate(matches, 1)
    }
    for path, (match, comment) in tqdm(named.items(), "Cutting clips", delay=1, disable=None, leave=False):
        cut.write_clip(library.file(match.video), path, match.start, match.end, comment=comment)
    for path in in_the_way(folder, list(answers)):
        if path not in named and CLIP.wrote(path) and cut.comment_of(path) in comments.values():
            path.unlink()
    return len(named)
