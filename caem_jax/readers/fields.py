"""Field names, times and video ids, however they are spelt."""

import contextlib
import functools
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from caem_jax.errors import CaemError, argument, quoted, some_of

# Within a role, an earlier spelling wins when a record has several.
_SPELLINGS = {
    "video": "vid video videoid videoname videofile videofilename videopath filename file clip clipid movie",
    "qid": "qid queryid sentenceid descid annotationid",
    "id": "id",
    "query": "query sentence caption description text desc querytext",
    "queries": "sentences queries captions",
    "start": "start starttime begin begintime tstart from timestart onset in",
    "end": "end endtime stop stoptime tend to timeend finish offset out",
    "duration": "duration videoduration videolength length dur",
    "windows": "relevantwindows timestamps timestamp windows window spans span ts",
    "predicted": "predrelevantwindows predictions prediction predwindows",
    "score": "score confidence",
    "split": "split subset",
    "fps": "fps",
    "frames": "numframes",
}
# Beside "description" or "text", which may well hold notes, even a loose spelling is a rival. Beside these it is not.
_SURELY_QUERIES = {"query", "sentence", "caption", "querytext"}
# These count only where a record has no spelling above for the role.
_LOOSE_SPELLINGS = {
    "video": "vidname imageid youtubeid ytid videouid clipuid clipname clipfile videourl filepath media",
    "query": "narration question label annotation action",
    "start": "starttimestamp segmentstart momentstart timein",
    "end": "endtimestamp stoptimestamp segmentend momentend timeout",
    "duration": "movieduration vidduration clipduration",
    "windows": "segment segments moment moments interval timerange",
    "rank": "rank",
}
_LOOSE_ROLES = {
    name: (role, rank) for role, names in _LOOSE_SPELLINGS.items() for rank, name in enumerate(names.split(), 100)
}
_ROLES = {name: (role, rank) for role, names in _SPELLINGS.items() for rank, name in enumerate(names.split())}
_UNITS = dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0)
_UNITS |= dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 0.001)
_UNITS |= dict.fromkeys(("min", "mins", "minute", "minutes"), 60.0)
_CLOCK_HINTS = ("hhmmss", "hmmss", "mmss", "mss")
_TIME_ROLES = ("start", "end", "duration")
_BLANKS = ("", "na", "n/a", "nan", "null", "none", "-", "#n/a")
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,6}):([0-5]?\d(?:[.,]\d{1,20})?)")
_NUMBER = re.compile(r"([+-]?(?:\d[\d.,' ]{0,40}|[.,]\d{1,40})(?:e[+-]?\d{1,3})?) ?([a-z]{0,12})")
_PLAIN = re.compile(r"[0-9]{1,9}(\.[0-9]{1,2})?")  # most times, and quick to read
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_MAX_SECONDS = 1e9
VIDEO_SUFFIXES = (
    *(".mp4", ".avi", ".mkv", ".mov", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv", ".flv", ".ts", ".ogv"),
    *(".mts", ".m2ts", ".m2t", ".mod", ".tod", ".mxf", ".dv", ".3gp", ".3g2", ".insv"),  # cameras and phones
    *(".h264", ".264", ".h265", ".265", ".hevc", ".dav", ".mjpeg"),  # security recorders
    *(".vob", ".m2v", ".mpe", ".asf", ".wtv", ".f4v", ".divx", ".rm", ".rmvb", ".ogm", ".qt"),
)
SOUND_SUFFIXES = (".mp3", ".m4a", ".m4b", ".wav", ".flac", ".ogg", ".oga", ".opus", ".aac", ".mka", ".wma", ".aiff")


class BadValue(ValueError):
    """A value that cannot be read. The reader adds the file and the place."""

    def __init__(self, problem: str, column: str = "") -> None:
        super().__init__(f"column {column}: {problem}" if column else problem)
        self.column = column


class AmbiguousNumber(BadValue):
    """Its comma may mark decimals or thousands, and nothing else in its file tells which."""


@contextlib.contextmanager
def at(path: object, place: str) -> Iterator[None]:
    """Gives a bad value its file and place."""
    try:
        yield
    except BadValue as error:
        joint = "," if error.column else ":"
        raise CaemError(f"{path}, {place}{joint} {error}.") from None


def reading_argument(name: str, value: str | None = None) -> str:
    """A reader's argument for a message. Those that are not of predictions are also keys of a config."""
    return argument(name, value) + ("" if name.startswith("prediction_") else f" (data.{name} in a config)")


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())


@functools.lru_cache(maxsize=1024)
def _role(name: str) -> tuple[str, int, float] | None:
    plain = plain_name(name)
    if plain in _ROLES:
        return (*_ROLES[plain], 1.0)
    for unit, scale in (_UNITS | dict.fromkeys(_CLOCK_HINTS, 1.0)).items():
        for stem in (plain.removesuffix(unit), plain.removesuffix("in" + unit)):
            if stem in _ROLES and _ROLES[stem][0] in _TIME_ROLES:
                return (*_ROLES[stem], scale)
    return None


@functools.lru_cache(maxsize=256)
def names_by_role(names: tuple[str, ...]) -> dict[str, str]:
    """The name that best spells each role. A bare "id" keeps that role, since only its context tells what it is."""
    known = sorted(
        (found[:2], index)
        for index, name in enumerate(names)
        if (found := _role(name) or _LOOSE_ROLES.get(plain_name(name)))
    )
    return {role: names[index] for (role, _), index in reversed(known)}


@functools.lru_cache(maxsize=1024)
def scale_of(name: str) -> float:
    """The seconds in the unit that a name such as start_ms gives, or else 1."""
    if found := _role(name):
        return found[2]
    return _UNITS.get(re.split(r"[\s_(\[-]+", name.lower().strip(" )]"))[-1], 1.0)


def spells(name: str, role: str) -> bool:
    """Whether it is one of the role's usual names, and not merely a loose one."""
    found = _role(name)
    return found is not None and found[0] == role


def rivals(names: tuple[str, ...], role: str) -> list[int]:
    """The indices of every name that could play `role`."""
    in_doubt = role == "query" and _SURELY_QUERIES.isdisjoint(map(plain_name, names))
    loose = _LOOSE_SPELLINGS[role].split() if in_doubt else ()
    return [index for index, name in enumerate(names) if spells(name, role) or plain_name(name) in loose]


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | float) and str(value).strip().lower() in _BLANKS)


def plain_number(value: Any) -> float | None:
    """With either decimal mark, and no unit. None if it is no number."""
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None


def decimal_mark(values: Iterable[str]) -> str | None:
    """The decimal mark that a file's numbers show beyond doubt, if they show exactly one."""
    marks = set()
    for value in set(values):
        number = _NUMBER.fullmatch(value.strip().lower())
        if number and not _THOUSANDS.fullmatch(number[1].strip()) and (used := re.findall("[.,]", number[1])):
            marks.add(used[-1] if used.count(used[-1]) == 1 else {".": ",", ",": "."}[used[-1]])
    return marks.pop() if len(marks) == 1 else None


def seconds(value: Any, mark: str | None = None, scale: float = 1.0) -> float:
    """Reads 12.5, "12,5", "12.5 s" or "1:05.5". `mark` settles "1,234", and `scale` is the column's unit."""
    if isinstance(value, str):
        result = _text_seconds(value, mark, scale)
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _MAX_SECONDS:
        result = value * scale
    else:
        result = math.nan
    if not abs(result) < _MAX_SECONDS:
        raise BadValue(f"{quoted(value)} is not a time. Write seconds, as in 65.5, or a clock time, as in 1:05.5")
    return result


def _text_seconds(value: str, mark: str | None, scale: float) -> float:
    if _PLAIN.fullmatch(value):
        return round(float(value) * scale, 12)
    text = unicodedata.normalize("NFKC", value).strip().lower().replace("−", "-").replace("’", "'").lstrip("'")
    if clock := _CLOCK.fullmatch(text):
        return round(3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", ".")), 9)
    number = _NUMBER.fullmatch(text)
    if not number or (number[2] and number[2] not in _UNITS):
        return math.nan
    digits = re.sub(r"(?<=\d)[' ](?=\d{3}(\D|$))", "", number[1].strip())
    if not _THOUSANDS.fullmatch(digits):
        mark = decimal_mark([digits])
    elif mark is None and "," in digits:
        raise AmbiguousNumber(
            f"{quoted(value)} could be {digits.replace(',', '.')} or {digits.replace(',', '')} seconds. "
            "Write it with a decimal point and no thousands mark"
        )
    grouping = "." if mark == "," else ","
    try:
        plain = re.sub(rf"(?<=\d)[{grouping}](?=\d{{3}}(\D|$))", "", digits)
        if grouping in plain:
            return math.nan
        return round(float(plain.replace(",", ".")) * _UNITS.get(number[2], scale), 12)
    except ValueError:
        return math.nan


def written_like(sample: str, time: float, mark: str, scale: float) -> str:
    """Seconds as a cell that `seconds` reads back: a clock time if `sample` is one, and else in its unit."""
    if clock := _CLOCK.fullmatch(sample):
        minutes, rest = divmod(time, 60)
        hours = f"{minutes // 60:0{len(clock[1])}.0f}:" if clock[1] else ""
        digits = f"{rest:011.8f}".rstrip("0").rstrip(".").replace(".", mark)
        return f"{hours}{minutes % 60 if hours else minutes:0{min(len(clock[2]), 2)}.0f}:{digits}"
    suffix = re.search(rf"(?<=\d) ?({'|'.join(_UNITS)})$", sample)
    digits = f"{time / (_UNITS[suffix[1]] if suffix else scale):.8f}".rstrip("0").rstrip(".")
    if _THOUSANDS.fullmatch(digits):
        digits += "0"
    return digits.replace(".", mark) + (suffix[0] if suffix else "")


def identifier(value: Any, what: str) -> str:
    """An id as text, so that 00607 and 50E06 stay what they are."""
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise BadValue(f"the {what} is {'missing' if is_blank(value) else quoted(value)}. Give it as text")
    text = unicodedata.normalize("NFC", str(value)).strip().strip("\u200b")
    as_formula = re.fullmatch(r'="(.*)"', text)  # how spreadsheets are made to keep leading zeros
    return (as_formula[1] if as_formula else text).encode(errors="replace").decode()


def _parts(name: str) -> tuple[list[str], set[str]]:
    """A name's folders, and its last part with and without a video suffix."""
    *folders, base = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    stem, dot, suffix = base.rpartition(".")
    spellings = {base, stem if dot + suffix.lower() in VIDEO_SUFFIXES else base}
    return [folder for folder in folders if folder not in ("", ".")], spellings


def folder_of(video: str) -> str:
    return "/".join(_parts(video)[0])


class VideoIds:
    """Finds a video among `names` with or without `v_`, a folder or a video suffix.

    A name whose folders agree with the video's wins. With `strict`, one whose folders disagree is never taken.
    """

    def __init__(self, names: Iterable[str], source: object, strict: bool = False) -> None:
        self._exact = set(names)
        self._source = source
        self._strict = strict
        self._whole: dict[tuple[str, ...], set[str]] = {}
        self._endings: dict[tuple[str, ...], set[str]] = {}
        for name in self._exact:
            folders, spellings = _parts(name)
            for spelling in spellings:
                self._whole.setdefault((*folders, spelling), set()).add(name)
                for first in range(len(folders) + 1):
                    self._endings.setdefault((*folders[first:], spelling), set()).add(name)

    def find(self, video: str) -> str | None:
        if video in self._exact:
            return video
        folders, spellings = _parts(video)
        forms = {form for base in spellings for form in (base, "v_" + base, base.removeprefix("v_"))}
        searches = [(self._whole, folders), (self._endings, folders)]
        for first in range(1, len(folders) + 1):
            searches.append((self._whole if self._strict else self._endings, folders[first:]))
        for index, within in searches:
            found = sorted({name for form in forms for name in index.get((*within, form), ())})
            if len(found) > 1:
                raise CaemError(
                    f"{self._source}: the video {video!r} could be {some_of(found)}. "
                    "Give one of those names in full, or rename one."
                )
            if found:
                return found[0]
        return None
