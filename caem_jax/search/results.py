"""Writes a search's results as clips, as a table or as WebVTT cues."""

import csv
import html
import io
import os
import posixpath
import re
from collections.abc import Mapping, Sequence

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.search import CAUTION
from caem_jax.search.library import Match

Answers = Mapping[str, Sequence[Match]]


def clock(seconds: float, decimals: int = 1) -> str:
    """A time as players show it, such as 1:02:03.4."""
    minutes, rest = divmod(round(seconds, decimals), 60)
    return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{rest:0{3 + decimals}.{decimals}f}"


def clip_name(query: str, place: int, match: Match) -> str:
    """A file name that any system takes, and that sorts by query and then by place."""
    stem = posixpath.splitext(posixpath.basename(match.video))[0]
    words, video = ("-".join(re.findall(r"\w+", text)).encode()[:60].decode(errors="ignore") for text in (query, stem))
    return f"{words}_{place:02}_{video}_{match.start:.1f}-{match.end:.1f}s.mp4"


def require_known_format(path: files.PathLike) -> None:
    if not os.fspath(path).lower().endswith((".csv", ".vtt")):
        raise CaemError(f"Results are written to a file that ends in .csv or .vtt, unlike {path}.")


def write_results(path: files.PathLike, answers: Answers) -> None:
    require_known_format(path)
    files.write_text(path, as_csv(answers) if os.fspath(path).lower().endswith(".csv") else as_webvtt(answers))


def as_csv(answers: Answers) -> str:
    """The columns are those of a file of labels, with the score beside them."""
    table = csv.writer(text := io.StringIO())
    table.writerow(["video", "start", "end", "query", "score"])
    for query, matches in answers.items():
        for match in matches:
            # A spreadsheet would run a cell that starts like a formula.
            video, words = re.sub(r"^(?=[=+\-@\s])", "./", match.video), re.sub(r"^(?='*[=+\-@])", "'", query.strip())
            table.writerow([video, f"{match.start:.3f}", f"{match.end:.3f}", words, f"{match.score:.4f}"])
    return text.getvalue()


def as_webvtt(answers: Answers) -> str:
    """Cues in the order of time, as the format demands. Each names its video."""
    found = [(query, match) for query, matches in answers.items() for match in matches]
    blocks = ["WEBVTT", f"NOTE {CAUTION}"]
    for query, match in sorted(found, key=lambda pair: pair[1].start):
        times = " --> ".join(clock(time, 3).zfill(12) for time in (match.start, match.end))
        lines = (html.escape(" ".join(line.split()), False) for line in (query, f"{match.video}, {match.score:.2f}"))
        blocks.append("\n".join([times, *lines]))
    return "\n\n".join(blocks) + "\n"
