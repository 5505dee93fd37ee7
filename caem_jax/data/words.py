"""A model's vocabulary: from a file of word vectors, or from a pretrained text encoder."""

import functools
from collections.abc import Iterable
from typing import Any

from ml_collections import ConfigDict

from caem_jax.data import sources
from caem_jax.data.vocabulary import Vocabulary
from caem_jax.readers.tokens import tokenise
from caem_jax.readers.word_vectors import WordVectors, cached, load_word_vectors
from caem_jax.storage.model_folder import SavedModel


def words_of(sentences: Iterable[str]) -> set[str]:
    return {word for sentence in sentences for word in tokenise(sentence)}


def load_vocabulary(config: ConfigDict, wanted: set[str]) -> tuple[Vocabulary, dict[str, Any] | None]:
    """Vectors for the wanted words, and the text encoder's name and revision if one made them."""
    if not config.data.text_encoder:
        return Vocabulary(*load_word_vectors(sources.word_vectors_path(config), wanted, config.data.extra_words)), None
    from caem_jax.encoders.text_encoder import TextEncoder

    encoder, words = TextEncoder(config.data.text_encoder), sorted(wanted)
    table = cached([encoder.description, words], lambda: WordVectors(words, encoder.encode(words)))
    return Vocabulary(*table, encoder.encode), encoder.description


def saved_vocabulary(saved: SavedModel) -> Vocabulary:
    """A text encoder is loaded only when a new word needs it."""
    if (description := saved.text_encoder) is None:
        return Vocabulary(saved.words, saved.word_vectors)

    @functools.cache
    def encoder() -> Any:
        from caem_jax.encoders.text_encoder import TextEncoder

        return TextEncoder(description["model"], description["revision"])

    return Vocabulary(saved.words, saved.word_vectors, lambda words: encoder().encode(words))
