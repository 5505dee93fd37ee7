"""Queries read as whole sentences: each becomes its sentence vector, followed by its tokens' vectors in context."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from caem_jax import files
from caem_jax.batch import CHARACTERS_PER_WORD
from caem_jax.data.vocabulary import Tabled, TextTable, Vocabulary
from caem_jax.encoders.protocols import EncodedSentences, SentenceEncoder
from caem_jax.errors import CaemError
from caem_jax.storage import tensors

CACHE_VERSION = 1
SENTENCES_AT_ONCE = 256

Rows = Float[np.ndarray, "places e"]


def encoded_rows(encoder: SentenceEncoder, sentences: Sequence[str]) -> list[Rows]:
    """Where the sentence's vector and the tokens' differ in width, zeros fill up the narrower."""
    encoded, name, count = encoder.encode(sentences), type(encoder).__name__, len(sentences)
    if not isinstance(encoded, EncodedSentences):
        raise CaemError(f"{name}.encode must return caem_jax.EncodedSentences, not {type(encoded).__name__}.")
    tokens, mask, whole = (np.asarray(part) for part in encoded)
    if tokens.ndim != 3 or whole.ndim != 2 or mask.shape != tokens.shape[:2] or {len(mask), len(whole)} != {count}:
        raise CaemError(
            f"For {count} sentences, {name}.encode must give tokens [{count}, l, e], a mask [{count}, l] and sentence "
            f"vectors [{count}, s]. It gave {tokens.shape}, {mask.shape} and {whole.shape}."
        )
    width, rows = max(tokens.shape[2], whole.shape[1]), []
    for sentence, vector, own, is_token in zip(sentences, whole, tokens, mask.astype(bool), strict=True):
        rows.append(np.zeros((1 + is_token.sum(), width), np.float32))
        rows[-1][0, : len(vector)], rows[-1][1:, : own.shape[1]] = vector, own[is_token]
        if not np.isfinite(rows[-1]).all():
            raise CaemError(f"{name}.encode gave values that are not finite for {sentence!r}. Mend the encoder.")
    return rows


class WholeSentences(Vocabulary):
    """Stands where a vocabulary does, and holds no words. The encoder is made only when a sentence needs it."""

    def __init__(self, make_encoder: Callable[[], SentenceEncoder], width: int | None = None) -> None:
        self.make_encoder = functools.cache(make_encoder)
        self._rows: dict[str, Rows] = {}
        super().__init__([], np.zeros((0, width or 0), np.float32))

    def unknown(self, words: Iterable[str]) -> list[str]:
        return []

    def encode(self, sentences: Sequence[str]) -> EncodedSentences:
        return self.make_encoder().encode(sentences)

    def too_long(self, sentences: Sequence[str]) -> list[str]:
        return self.make_encoder().too_long(sentences)

    def keep(self, sentences: Iterable[str], cache_key: object = None, encoder: SentenceEncoder | None = None) -> None:
        """Encodes the sentences once and for all, perhaps with another `encoder`. A `cache_key` keeps them on disk."""
        wanted = sorted(set(sentences))
        path = (
            files.data_dir()
            / "caem_cache"
            / f"sentences_{files.digest([CACHE_VERSION, cache_key, wanted])}.safetensors"
        )
        stored = {}
        with contextlib.suppress(OSError, CaemError):
            stored = tensors.load(path) if cache_key else {}
        if not stored:
            rows = self._rows_of(wanted, encoder)
            stored = {"rows": np.concatenate(rows), "ends": np.cumsum([len(own) for own in rows])}
            if cache_key:
                tensors.save(path, stored)
        self._rows |= zip(wanted, np.split(stored["rows"], stored["ends"][:-1]), strict=True)
        self.vectors = np.zeros((0, stored["rows"].shape[1]), np.float32)

    def _rows_of(self, sentences: Sequence[str], encoder: SentenceEncoder | None = None) -> list[Rows]:
        new = sorted(set(sentences) - self._rows.keys(), key=lambda text: (len(text), text))
        fresh: dict[str, Rows] = {}
        for first in tqdm(
            range(0, len(new), SENTENCES_AT_ONCE), "Encoding queries", delay=2, disable=None, leave=False
        ):
            some = new[first : first + SENTENCES_AT_ONCE]
            fresh |= dict(zip(some, encoded_rows(encoder or self.make_encoder(), some), strict=True))
        return [fresh[sentence] if sentence in fresh else self._rows[sentence] for sentence in sentences]

    @property
    def digest(self) -> str:
        """Of the sentence vectors that it keeps."""
        return files.digest_bytes(self.sentence_vectors(list(self._rows)).tobytes())

    def sentence_vectors(self, sentences: Sequence[str]) -> Float[np.ndarray, "b e"]:
        return np.stack([rows[0] for rows in self._rows_of(sentences)])

    def tabled(self, sentences: Iterable[str], max_words: int) -> Tabled:
        rows = [own[:max_words] for own in self._rows_of(list(sentences))]
        if (width := self.vectors.shape[1]) and rows[0].shape[1] != width:
            raise CaemError(
                f"The text encoder gives {rows[0].shape[1]} numbers a token, and the model needs {width}. "
                "Give the encoder of training."
            )
        vectors = np.concatenate([np.zeros_like(rows[0][:1]), *rows])
        table = TextTable(vectors, np.zeros((len(vectors), CHARACTERS_PER_WORD), np.uint8))
        lengths = np.array([len(own) for own in rows], np.int32)
        return Tabled(table, np.arange(1, len(vectors), dtype=np.int32), lengths, [""])
