"""A model's vocabulary: from a file of word vectors, or from a pretrained text encoder."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from ml_collections import ConfigDict

from caem_jax.config import parts
from caem_jax.config.keys import Settings, fill, key
from caem_jax.data import sources
from caem_jax.data.vocabulary import Tokeniser, Vocabulary
from caem_jax.data.whole_sentences import WholeSentences
from caem_jax.encoders.protocols import SentenceEncoder
from caem_jax.readers.tokens import TOKENISERS, tokenise
from caem_jax.readers.word_vectors import WordVectors, cached, load_word_vectors
from caem_jax.storage.model_folder import SavedModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextSettings(Settings):
    encoder: str = key(
        "data.text_encoder",
        "",
        "A pretrained encoder's hub name or folder, or the import path of your own, in place of word vectors.",
        base=SentenceEncoder,
    )
    unit: str = key(
        "data.text_unit",
        "word",
        "Whether a pretrained encoder reads each word alone, or whole sentences. Your own always reads sentences.",
        choices=("word", "sentence"),
    )
    tokeniser: str = key(
        "data.tokeniser",
        "plain",
        "How a query is split into words. The authors' way leaves colons and single quotation marks on them.",
        choices=tuple(TOKENISERS),
        formerly="release",
    )
    max_words: int = key("data.max_words", 96, "Longer queries are cut to this many words or tokens.", least=1)
    extra_words: int = key(
        "data.extra_words",
        50_000,
        "How many lower-case words from the top of the vector file a model keeps for new queries.",
        least=0,
        at_inference=True,
    )

    @property
    def tokenise(self) -> Tokeniser:
        return TOKENISERS[self.tokeniser]

    @property
    def reads_sentences(self) -> bool:
        return parts.is_import_path(self.encoder) or (self.unit == "sentence" and bool(self.encoder))


def words_of(sentences: Iterable[str], tokenise: Tokeniser = tokenise) -> set[str]:
    return {word for sentence in sentences for word in tokenise(sentence)}


def _sentence_encoder(config: ConfigDict, description: dict[str, Any] | None = None) -> Any:
    if parts.is_import_path(name := TextSettings.of(config).encoder):
        return fill(parts.named("data.text_encoder", name), config)
    from caem_jax.encoders.loading import load_text_encoder

    return load_text_encoder(name, description and description["revision"])


def load_text(config: ConfigDict, sentences: Sequence[str]) -> tuple[Vocabulary, dict[str, Any] | None]:
    """What a model needs to read these queries, and the text encoder's name and revision if there is one."""
    settings = TextSettings.of(config)
    if not settings.reads_sentences:
        return load_vocabulary(config, words_of(sentences, settings.tokenise))
    encoder = _sentence_encoder(config)
    vocabulary = WholeSentences(lambda: encoder)
    if parts.is_import_path(settings.encoder):
        vocabulary.keep(sentences)  # Not on disk, since nothing tells when a user's encoder has changed.
        return vocabulary, {"model": parts.class_name(settings.encoder), "revision": "own"}
    vocabulary.keep(sentences, encoder.description["revision"])
    return vocabulary, encoder.description


def load_vocabulary(config: ConfigDict, wanted: set[str]) -> tuple[Vocabulary, dict[str, Any] | None]:
    """Vectors for the wanted words, and the text encoder's name and revision if one made them."""
    settings = TextSettings.of(config)
    if not settings.encoder:
        table = load_word_vectors(sources.word_vectors_path(config), wanted, settings.extra_words)
        return Vocabulary(*table, tokenise=settings.tokenise), None
    if settings.reads_sentences:
        return load_text(config, sorted(wanted) or ["a"])
    from caem_jax.encoders.text_encoder import TextEncoder

    encoder, words = TextEncoder(settings.encoder), sorted(wanted)
    table = cached([encoder.description, words], lambda: WordVectors(words, encoder.encode(words)))
    return Vocabulary(*table, encoder.encode, settings.tokenise), encoder.description


def saved_vocabulary(saved: SavedModel, sentences: Sequence[str] = ()) -> Vocabulary:
    """A text encoder is loaded only when a new query needs it. `sentences` are those of a split that will be scored."""
    settings, description = TextSettings.of(saved.config), saved.text_encoder
    if description is None:
        return Vocabulary(saved.words, saved.word_vectors, tokenise=settings.tokenise)
    if settings.reads_sentences:
        vocabulary = WholeSentences(lambda: _sentence_encoder(saved.config, description), saved.sizes.word_width)
        if parts.is_import_path(settings.encoder):
            vocabulary.make_encoder()  # A missing class is reported at once.
        elif sentences:
            vocabulary.keep(sentences, description["revision"])
        return vocabulary

    @functools.cache
    def encoder() -> Any:
        from caem_jax.encoders.text_encoder import TextEncoder

        return TextEncoder(settings.encoder or description["model"], description["revision"])

    return Vocabulary(saved.words, saved.word_vectors, lambda words: encoder().encode(words), settings.tokenise)
