import gzip
import io
import zipfile

import pytest

from caem_jax import files
from caem_jax.errors import CaemError
from caem_jax.readers import word_vectors
from caem_jax.readers.word_vectors import load_word_vectors, tokenise

GLOVE = ". . . 9 9\n. 1 2\nDoor 8 8\nat\u00a0home 7 7\ndoor 3 4\nat 5 6\nParis 0.5 0\n"


def zipped(text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("glove.txt", text)
    return buffer.getvalue()


def table(path, wanted=(".", "door", "at", "paris"), extra=0):
    words, vectors = load_word_vectors(path, wanted, extra)
    return dict(zip(words, vectors.tolist(), strict=True))


@pytest.mark.parametrize(
    "content",
    [
        GLOVE,
        zipped(GLOVE),
        gzip.compress(GLOVE.encode()),
        "7 2\n" + GLOVE.replace("\n", " \r\n"),
        GLOVE.encode("utf-16"),
        GLOVE.encode("utf-8-sig"),
    ],
    ids=["text", "zip", "gzip", "word2vec", "utf16", "marked"],
)
def test_tokens_with_spaces_overwrite_nothing(write, content):
    assert table(write("vectors", content)) == {".": [1, 2], "door": [3, 4], "at": [5, 6], "paris": [0.5, 0]}


def test_the_first_lower_case_words_are_kept_too(write):
    assert list(table(write("v", "The 1\nthe 2\n, 3\nof 4\nand 5\nrare 6\n"), ["rare"], extra=2)) == [
        "the",
        "of",
        "rare",
    ]


def test_a_file_is_read_once_until_it_changes(write, monkeypatch):
    path, reads, read = write("v", "door 1 2\n"), [], word_vectors.read_word_vectors
    monkeypatch.setattr(word_vectors, "read_word_vectors", lambda *given: reads.append(1) or read(*given))
    assert table(path) == table(path) == {"door": [1, 2]} and len(reads) == 1
    assert table(write("v", "door 3 44\n")) == {"door": [3, 44]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<html><body>Sign in</body></html>", "web page"),
        (zipped(GLOVE)[:-30], "cut short"),
        ("door 1 2\nwindow 1", "line 2"),
        ("a 1 2\ndoor 1 nan\nb 1 2", "line 2"),
        ("zebra 1 2", "no vector for any word"),
        ("x" * 1_000_002, "limit"),
    ],
    ids=range(6),
)
def test_a_damaged_file_is_named_and_nothing_is_cached(write, monkeypatch, tmp_path, content, message):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "data"))
    with pytest.raises(CaemError, match=f"glove.zip.*{message}"):
        table(write("glove.zip", content))
    assert not files.data_dir().exists()


def test_tokens():
    assert tokenise(' A man’s T-shirt (red),\n"falls".') == ["a", "man's", "t", "shirt", "red", "falls"]
