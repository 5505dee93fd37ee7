"""Opens text and JSON files as people save them, within stated limits."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import chardet
import numpy as np

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.readers.fields import reading_argument

MAX_FILE_BYTES = 1 << 30
MAX_ROWS = 5_000_000
MAX_LINE_CHARACTERS = 1_000_000

# Among all that the library knows, it takes short Western files for the code pages of DOS and the classic Mac OS.
_GUESSED = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "cp932", "cp949", "big5", "gbk"),
    *("cp1257", "cp866", "iso8859-2", "iso8859-5", "iso8859-7", "koi8-r", "koi8-u", "euc-jp"),
)
LINE_END = re.compile(r"\r\r\n|\r\n|\r|\n")
_CHUNK_BYTES = 4 * MAX_LINE_CHARACTERS + 4  # more than any line within the limit takes
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\x89HDF": "an HDF5 file, not text. Check which file is given as which argument",
    b"\x80\x04\x95": "a pickle, which could run code and so is never read. Save its content as JSON",
    b"PAR1": "a Parquet file. Save it as CSV or JSON lines",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the file itself",
}


class TextFile(NamedTuple):
    path: files.Path
    content: str  # with Unix line ends, and each line under the number that it has in the file
    encoding: str

    @property
    def notes(self) -> list[str]:
        if _is_utf(self.encoding) or self.content.isascii():
            return []
        remedy = f"save it as UTF-8, or name its encoding with {reading_argument('encoding')}"
        return [f"It is read as {self.encoding}. If that garbles it, {remedy}."]


def require_file(path: files.Path) -> None:
    if not path.exists():
        raise CaemError(f"There is no file {path}. Check the path.")
    if path.is_dir():
        raise CaemError(f"{path} is a folder. Give one file.")


def encoding_of(content: bytes, given: str = "") -> str:
    """`given` replaces any guess but UTF, so that one argument serves a call that reads files of both kinds."""
    guess = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_GUESSED)["encoding"]
    if guess in (None, "ascii"):
        return given or "utf-8"
    if _is_utf(guess):
        return guess
    return "utf-8" if _is_mostly_utf8(content) else given or guess


def _is_mostly_utf8(content: bytes) -> bool:
    """One stray byte rules UTF-8 out for chardet. In other encodings, most of what is not ASCII is no valid UTF-8."""
    signs = content.decode(errors="replace")
    beyond_ascii = len(signs) - len(signs.encode("ascii", errors="ignore"))
    return 4 * signs.count("\ufffd") <= beyond_ascii


def _is_utf(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith("utf")


def is_web_page(head: bytes) -> bool:
    return re.match(rb"\W*<(!doctype|html|\?xml)", head[:200].lower()) is not None and b"<ANNOTATION_D" not in head


def refuse_web_page(path: files.Path, head: bytes) -> None:
    if is_web_page(head):
        raise CaemError(f"{path} is a web page, not data. Download the raw file again.")


def refuse_other_formats(path: files.Path, head: bytes) -> None:
    for start, what in _NOT_TEXT.items():
        if head.startswith(start):
            raise CaemError(f"{path} is {what}.")
    refuse_web_page(path, head)


def _without_wrapping(text: str) -> str:
    """Blanks the code fence and // comments around pasted data, so that line numbers hold."""
    if opening := re.match(r"(?:[ \t]*(?:(?:```|//).*)?\n)+", text):
        text = "\n" * opening[0].count("\n") + text[opening.end() :]
        return text.rstrip().removesuffix("```") if "```" in opening[0] else text
    return text


def _check_file(path: files.Path) -> None:
    """Refuses what is not text, and counts lines and records by chunks, so that a file past a limit is never loaded."""
    require_file(path)
    if files.size(path) > MAX_FILE_BYTES:
        raise CaemError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20:,} MB. Split it.")
    with path.open("rb") as file:
        chunk = file.read(_CHUNK_BYTES)
        refuse_other_formats(path, chunk)
        head = _without_wrapping(chunk.replace(b"\0", b"").decode("ascii", errors="ignore"))
        one_value = looks_like_json(head) and not re.match(r"\s*\{.*\}\s*\n\s*\{", head)
        # A record is counted by the mark that opens it, or by its comma if it is a plain value.
        mark = b"[" if re.match(r"\s*\[\s*\[", head) else b"," if re.match(r'\s*\[\s*["\d]', head) else b"{"
        line_end = b"\n" if b"\n" in chunk or b"\r" not in chunk else b"\r"
        lines = 0
        records = -1 if mark == b"[" else 0
        while chunk:
            codes = np.frombuffer(chunk, np.uint8)  # NumPy counts several times faster than bytes.count.
            ends = int(np.count_nonzero(codes == ord(line_end)))
            if not ends and len(chunk) == _CHUNK_BYTES and not one_value:
                raise line_too_long(path, lines + 1)
            lines += ends
            records += int(np.count_nonzero(codes == ord(mark))) if one_value else 0
            if max(lines, records) > MAX_ROWS:
                what = "lines" if lines > MAX_ROWS else "records"
                raise CaemError(f"{path} has more than the limit of {MAX_ROWS:,} {what}. Split it.")
            chunk = file.read(_CHUNK_BYTES)


def read_text(path: files.Path, encoding: str = "") -> TextFile:
    _check_file(path)
    text = decode(path, path.read_bytes(), encoding)
    if not text.content.strip():
        raise CaemError(f"{path} is empty. Check that it was saved or downloaded whole.")
    return text


def decode(path: files.Path, data: bytes, encoding: str = "", errors: str = "strict") -> TextFile:
    files.require_encoding(encoding)
    encoding = encoding_of(data, encoding)
    try:
        content = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        raise CaemError(f"{path}, byte {error.start}: this is not text in {encoding}. Save it as UTF-8.") from None
    if "\r" in content:
        content = LINE_END.sub("\n", content)
    content = content.replace("\ufeff", "").rstrip("\x00\x1a")
    if "\x00" in content and errors == "strict":
        raise CaemError(f"{path} is not a text file. Save it as UTF-8 text.")
    return TextFile(path, _without_wrapping(content), encoding)


def numbered_lines(path: files.Path, text: str) -> Iterator[tuple[int, str]]:
    """Every line, with its number from 1."""
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise line_too_long(path, number)
        yield number, line


def line_too_long(path: files.Path, number: int) -> CaemError:
    return CaemError(
        f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters. Put one record on a line."
    )


def looks_like_json(text: str) -> bool:
    return re.match(r"\s*(\{|\[\s*([\[{\]\"\d]|$))", text) is not None


def json_values(path: files.Path, text: str) -> list[tuple[int, Any]]:
    """The values of a JSON or JSON-lines file, each with the line where it starts."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for key, value in pairs:
            if merged.setdefault(key, value) is not value and merged[key] != value:
                raise ValueError(f"the key {key[:60]!r} comes twice with different values")
        return merged

    decoder = json.JSONDecoder(object_pairs_hook=without_repeats, strict=False)
    gap = re.compile(r"[\s,]*")
    values: list[tuple[int, Any]] = []
    line = 1
    counted = 0
    place = 0
    while (place := gap.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        line = line + text.count("\n", counted, place)
        counted = place
        try:
            value, place = decoder.raw_decode(text, place)
        except json.JSONDecodeError as error:
            raise CaemError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
                "Mend it, or fetch the file again if it was cut short."
            ) from None
        except RecursionError:
            raise CaemError(f"{path}, from line {line}: nested too deeply. Check that it is the right file.") from None
        except ValueError as error:
            raise CaemError(f"{path}, from line {line}: {error}. Mend the file.") from None
        values.append((line, value))
        if len(values) > 1 and place - counted > MAX_LINE_CHARACTERS:
            raise line_too_long(path, line)
        if len(values) > MAX_ROWS or (isinstance(value, list | dict) and len(value) > MAX_ROWS):
            raise CaemError(f"{path} has more than the limit of {MAX_ROWS:,} records. Split it.")
    return values
