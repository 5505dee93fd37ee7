"""Writes a search's results as a table, WebVTT cues or a timeline, or as clips in a folder with other files."""

import collections
import csv
import html
import io
import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence

from tqdm import tqdm

from caem_jax import files
from caem_jax.errors import CaemError, argument, printable
from caem_jax.readers.sheet import guarded_cell
from caem_jax.search import CAUTION
from caem_jax.search.library import VideoLibrary
from caem_jax.search.media import cut, timelines
from caem_jax.search.query.matches import Match
from caem_jax.storage.outputs import TIMELINE, OutputKind

MatchesByQuery = Mapping[str, Sequence[Match]]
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


TABLE = OutputKind("a table of results", _is_table)
CUES = OutputKind("a file of results", _is_cues)


def clock(seconds: float, decimals: int = 1) -> str:
    """A time as players show it, such as 1:02:03.4."""
    minutes, rest = divmod(round(seconds, decimals), 60)
    return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{rest:0{3 + decimals}.{decimals}f}"


def kind_of(path: files.PathLike) -> OutputKind:
    kinds = {".csv": TABLE, ".vtt": CUES} | dict.fromkeys(timelines.SUFFIXES, TIMELINE)
    kind = kinds.get(files.Path(path).suffix.lower())
    if kind is None:
        raise CaemError(
            f"Results are written to a file that ends in .csv or .vtt, or as a timeline in .otio, .edl or .fcpxml, "
            f"unlike {path}."
        )
    if kind is TIMELINE:
        timelines.library()  # A missing extra is reported before the work.
    return kind


def outputs_of(path: files.PathLike, videos: Sequence[str]) -> list[tuple[files.Path, OutputKind]]:
    """What to claim for `write_results`, before it is known which of these videos the results are in."""
    target = files.absolute(path)
    kind = kind_of(target)
    names = {name for video in videos for name in _cue_names(target, video)} if kind is CUES else set()
    return [(target, kind), *((file, kind) for file in _beside(target) if file.name in names)]


def write_results(
    path: files.PathLike, answers: MatchesByQuery, file_of: Callable[[str], files.PathLike] = files.absolute
) -> list[files.Path]:
    """Returns the files that it wrote. `file_of` gives a video's own file, to which a timeline links."""
    target = files.absolute(path)
    kind = kind_of(target)
    if kind is CUES:
        return _write_cues(target, answers)
    text = as_csv(answers) if kind is TABLE else timelines.as_timeline(as_clips(answers, file_of), target.suffix)
    files.write_text(target, text)
    return [target]


def as_clips(answers: MatchesByQuery, file_of: Callable[[str], files.PathLike]) -> list[timelines.Clip]:
    """By query, and best first."""
    return [
        timelines.Clip(file_of(match.video), match.start, match.end, query, _details(match))
        for query, matches in answers.items()
        for match in matches
    ]


def _details(match: Match) -> str:
    score = f"{match.score:.2f}" + (" (only the closest)" if match.confident is False else "")
    return f"{files.shown(match.video)}, {score}" + (f", said: {match.text}" if match.source == "speech" else "")


def as_csv(answers: MatchesByQuery) -> str:
    """The columns are those of a file of labels, with the score and a checksum beside them."""
    rows = []
    for query, matches in answers.items():
        for match in matches:
            video = guarded_cell("video", files.shown(match.video))
            words = guarded_cell("query", printable(query).strip())
            rows.append([video, f"{match.start:.3f}", f"{match.end:.3f}", words, f"{match.score:.4f}"])
    text = io.StringIO()
    csv.writer(text).writerows(_with_checksum(rows))
    return text.getvalue()


def _cue_names(path: files.Path, video: str) -> tuple[str, str]:
    """NAME.VIDEO.vtt, and a name for when another video of the results would get the same."""
    start = f"{path.stem}.{_plain(posixpath.splitext(video)[0])}"
    return start + path.suffix, f"{start}-{files.digest(video)[:8]}{path.suffix}"


def _beside(path: files.Path) -> list[files.Path]:
    return [file for file in path.parent.glob(f"*{path.suffix}") if file.name.startswith(f"{path.stem}.")]


def _write_cues(path: files.Path, answers: MatchesByQuery) -> list[files.Path]:
    """A file of cues has one video's clock. Those that an earlier search wrote under this name are removed."""
    by_video = collections.defaultdict(list)
    for query, matches in answers.items():
        for match in matches:
            by_video[match.video].append((query, match))
    part_of = f"NOTE One video of the results {files.digest(path.name)}"
    if len(by_video) > 1:
        names = {video: _cue_names(path, video) for video in by_video}
        takers = collections.Counter(usual.casefold() for usual, _ in names.values())
        texts = {
            path.with_name(usual if takers[usual.casefold()] == 1 else unique): as_webvtt(by_video[video], part_of)
            for video, (usual, unique) in names.items()
        }
    else:
        texts = {path: as_webvtt(next(iter(by_video.values()), []))}
    for file, text in texts.items():
        files.write_text(file, text)
    for file in _beside(path):
        if file not in texts and CUES.wrote(file) and (file == path or part_of in file.read_text()):
            file.unlink()
    return list(texts)


def as_webvtt(found: Sequence[tuple[str, Match]], *notes: str) -> str:
    """Cues for queries and their matches in one video, in the order of time, as the format demands."""
    blocks = [_OPENING, *notes]
    for query, match in sorted(found, key=lambda pair: pair[1].start):
        times = " --> ".join(clock(time, 3).zfill(12) for time in (match.start, match.end))
        lines = (html.escape(" ".join(line.split()), False) for line in (printable(query), _details(match)))
        blocks.append("\n".join([times, *lines]))
    cues = "\n\n".join(blocks)
    return f"{cues}{_CLOSING}{files.digest(cues)}\n"


_COMMENT = "Cut by caem search"
CLIP = OutputKind("a clip", lambda path: cut.comment_of(path).startswith(_COMMENT))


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
        raise CaemError(f"{folder} is a file. Give a folder as {argument('clips')}.")
    pattern = re.compile(rf"({'|'.join(map(_plain, queries))})_\d\d+_.*_[\d.]+-[\d.]+s\.mp4")
    return [path for path in folder.glob("*.mp4") if pattern.fullmatch(path.name)]


def write_clips(library: VideoLibrary, answers: MatchesByQuery, folder: files.Path) -> int:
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
