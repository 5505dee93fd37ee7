"""Writes a search's results as a table or as WebVTT cues."""

import csv
import html
import io
import os
from collections.abc import Mapping, Sequence

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.readers.table import guarded, guarded_path
from caem_jax.search import CAUTION
from caem_jax.search.library import Match
from caem_jax.storage.outputs import Kind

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
            video, words = guarded_path(match.video), guarded(query.strip())
            rows.append([video, f"{match.start:.3f}", f"{match.end:.3f}", words, f"{match.score:.4f}"])
    csv.writer(text := io.StringIO()).writerows(_with_checksum(rows))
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
