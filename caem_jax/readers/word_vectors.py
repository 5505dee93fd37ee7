"""Splits a query into words, and reads their vectors: GloVe, word2vec and fastText text, plain, zipped or gzipped."""

import contextlib
import gzip
import io
import itertools
import json
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from caem_jax import files, tensors
from caem_jax.errors import CaemError, quoted, some_of
from caem_jax.readers import fields, text

_AS_SPACES = str.maketrans(dict.fromkeys(',/"-;.&?!()“”–—', " ") | {"’": "'", "\u200b": ""})


def tokenise(sentence: str) -> list[str]:
    """As the authors' release does, which leaves colons and single quotation marks on their words."""
    return unicodedata.normalize("NFC", sentence).lower().translate(_AS_SPACES).split()


def tokenise_plainly(sentence: str) -> list[str]:
    """Every mark and symbol counts as a space, but for an apostrophe inside a word."""
    words = tokenise(sentence)
    spaced = "".join(" " if char != "'" and unicodedata.category(char)[0] in "PS" else char for char in " ".join(words))
    return [bare for word in spaced.split() if (bare := word.strip("'"))] or words


TOKENISERS = {"plain": tokenise_plainly, "release": tokenise}


class WordVectors(NamedTuple):
    words: list[str]
    vectors: Float[np.ndarray, "vocabulary embedding"]


def load_word_vectors(path: files.PathLike, wanted: Collection[str], extra: int) -> WordVectors:
    """`read_word_vectors` through a cache, which a changed file or word list misses."""
    path = files.absolute(path)
    text.require_file(path)
    return cached([files.signature(path), sorted(wanted), extra], lambda: read_word_vectors(path, wanted, extra))


def cached(key: object, make: Callable[[], WordVectors]) -> WordVectors:
    path = files.cache_dir() / f"words_{files.digest([1, key])}.safetensors"
    with contextlib.suppress(OSError, CaemError):
        stored = tensors.load(path)
        return WordVectors(json.loads(stored["words"].tobytes()), stored["vectors"])
    table = make()
    words = np.frombuffer(json.dumps(table.words).encode(), np.uint8)
    tensors.save(path, {"words": words, "vectors": table.vectors}, private=True)
    return table


def read_word_vectors(path: files.Path, wanted: Collection[str], extra: int) -> WordVectors:
    """Streams the file once, for the `wanted` words and its first `extra` lower-case words.

    A wanted word that comes only with capitals takes its first such vector.
    """
    found: dict[str, np.ndarray] = {}
    capitalised: dict[str, np.ndarray] = {}
    wanted = set(wanted)
    width = 0
    spare = extra
    skipped = None
    for number, line in tqdm(_lines(path), "Reading word vectors", unit=" lines", delay=2, disable=None, leave=False):
        if not width:
            cells = line.split()
            if number <= 3 and len(cells) == 2 and all(cell.isdecimal() for cell in cells):
                continue  # word2vec's header
            if line.startswith("#") and not _trailing_numbers(cells):
                continue
            width = _trailing_numbers(cells)
            if not width:
                raise _bad_line(path, number, line, "a word and its numbers")
        head = line.split(maxsplit=1)[0]
        word = head.lower()
        skipped = (number, line)
        is_spare = spare > 0 and head == word and tokenise(word) == [word]
        if word in found or not (is_spare or (word in wanted and (head == word or word not in capitalised))):
            continue
        token, vector = _parse(path, number, line, width)
        if token == head:  # Otherwise the token holds spaces, and no query can contain it.
            (found if head == word else capitalised)[word] = vector
            spare -= is_spare
    if skipped:
        _parse(path, *skipped, width)  # A download that was cut short ends in a broken line.
    found |= {word: vector for word, vector in capitalised.items() if word not in found}
    if not found:
        raise CaemError(f"{path} has no vector for any word of the queries. Give GloVe, word2vec or fastText text.")
    return WordVectors(list(found), np.stack(list(found.values())))


def _trailing_numbers(cells: list[str]) -> int:
    numbers = map(fields.plain_number, reversed(cells[1:]))
    return sum(1 for _ in itertools.takewhile(lambda number: number is not None, numbers))


def _parse(path: files.Path, number: int, line: str, width: int) -> tuple[str, np.ndarray]:
    """The last `width` fields are the vector, and the rest is the token."""
    token, *numbers = line.rsplit(maxsplit=width)
    with contextlib.suppress(ValueError), np.errstate(over="ignore"):
        if "," in line[len(token) :]:
            numbers = [cell.replace(",", ".") for cell in numbers]
        vector = np.array(numbers, np.float32)
        if len(vector) == width and np.isfinite(vector).all():
            return token.strip(" \t"), vector
    raise _bad_line(path, number, line, f"a word and {width} finite numbers")


def _bad_line(path: files.Path, number: int, line: str, expected: str) -> CaemError:
    return CaemError(
        f"{path}, line {number}: expected {expected}, not {quoted(line)}. "
        "Give word vectors as text, and download the file again if it was cut short."
    )


def _unpacked(path: files.Path, stack: contextlib.ExitStack) -> IO[bytes]:
    file = stack.enter_context(path.open("rb"))
    head = file.read(200)
    file.seek(0)
    text.refuse_web_page(path, head)
    if head.startswith(b"\x1f\x8b"):
        return stack.enter_context(gzip.open(file))  # type: ignore[arg-type]
    if not head.startswith(b"PK\x03\x04"):
        return file
    archive = stack.enter_context(zipfile.ZipFile(file))
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith(("__MACOSX", "."))]
    names = [name for name in names if "readme" not in name.lower() and "licen" not in name.lower()]
    if len(names) != 1:
        raise CaemError(f"{path} holds {some_of(names) or 'no file'}. Unpack it, and give the one file to use.")
    return stack.enter_context(archive.open(names[0]))


def _lines(path: files.Path) -> Iterator[tuple[int, str]]:
    try:
        with contextlib.ExitStack() as stack:
            file = _unpacked(path, stack)
            head = file.read(1 << 14)
            while head[-1:] > b"\x7f" and len(head) < 1 << 16 and (more := file.read(4)):
                head += more  # A sample must not end inside a character.
            file.seek(0)
            reader = io.TextIOWrapper(file, text.encoding_of(head), errors="replace")
            lines = iter(lambda: reader.readline(text.MAX_LINE_CHARACTERS + 1), "")
            for number, line in enumerate(lines, 1):
                if len(line) > text.MAX_LINE_CHARACTERS:
                    raise text.line_too_long(path, number)
                line = line.removeprefix("\ufeff")
                if line not in ("", "\x1a") and not line.isspace():
                    yield number, line
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, UnicodeError, RuntimeError) as error:
        raise CaemError(f"{path} is damaged or cut short ({error}). Download it again.") from error
