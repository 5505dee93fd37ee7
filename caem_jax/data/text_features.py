"""Features of each query that were computed elsewhere, in the layout of Moment-DETR and lighthouse."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from caem_jax import files
from caem_jax.encoders.protocols import EncodedSentences, SentenceEncoder
from caem_jax.errors import CaemError, quoted, some_of
from caem_jax.readers import stores
from caem_jax.readers.annotations import Query
from caem_jax.readers.arrays import read_rows, reading

TOKENS, SENTENCE = "last_hidden_state", "pooler_output"


class StoredText(SentenceEncoder):
    """Looks the queries' sentences up by their ids. `other` makes the encoder for any further sentence."""

    def __init__(self, path: files.Path, queries: Sequence[Query], other: Callable[[], SentenceEncoder]) -> None:
        self._path, self._other = path, other
        self._store = stores.open_store(path, [TOKENS])
        stored = set(self._store.names)
        self._names: dict[str, str] = {}
        sentences: dict[str, str] = {}
        for query in queries:
            if sentences.setdefault(str(query.qid), query.sentence) != query.sentence:
                raise CaemError(
                    f"data.text_features finds a query by its id, and {quoted(query.qid)} is the id of both "
                    f"{quoted(sentences[str(query.qid)])} and {quoted(query.sentence)}. "
                    "Give every query of all splits its own qid in the annotations."
                )
        for qid, sentence in sentences.items():
            if name := next((name for name in (f"qid{qid}", qid) if name in stored), None):
                self._names.setdefault(sentence, name)
        if lacking := [qid for qid, sentence in sentences.items() if sentence not in self._names]:
            raise CaemError(
                f"{path} has no text features for {len(lacking):,} of {len(sentences):,} queries, with the ids "
                f"{some_of(lacking, 3)}. It holds {some_of(sorted(stored), 3) or 'nothing'}. "
                f"Add them under names such as qid{lacking[0]}.npz."
            )

    def close(self) -> None:
        self._store.stack.close()

    def encode(self, sentences: Sequence[str]) -> EncodedSentences:
        if not set(sentences) <= self._names.keys():
            return self._other().encode(sentences)
        tokens, wholes = zip(*(self._read(self._names[sentence]) for sentence in sentences), strict=True)
        if len(widths := {(own.shape[1], len(whole)) for own, whole in zip(tokens, wholes, strict=True)}) > 1:
            raise CaemError(f"{self._path} holds features of different widths, {sorted(widths)}. Use one encoder.")
        lengths = np.array([len(own) for own in tokens])
        mask = np.arange(lengths.max())[None] < lengths[:, None]
        padded = np.zeros((*mask.shape, tokens[0].shape[1]), np.float32)
        padded[mask] = np.concatenate(tokens)
        return EncodedSentences(padded, mask, np.stack(wholes))

    def _read(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The tokens' vectors, and the sentence's, which is their mean unless it is stored."""
        with contextlib.ExitStack() as stack:
            node, source = self._store.open(name, stack)
            with reading(source):
                named: Any = node if hasattr(node, "keys") else {TOKENS: node}
                if not (found := [key for key in (TOKENS, SENTENCE) if key in named]):
                    raise CaemError(
                        f"{source} holds {some_of(list(named))}. Name the tokens' vectors {TOKENS}, "
                        f"and the sentence's {SENTENCE}."
                    )
                arrays = [read_rows(named[key], source) for key in found]
        return arrays[0], arrays[-1].mean(axis=0)
