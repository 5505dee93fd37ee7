"""A model's vocabulary: from a file of word vectors, or from a pretrained text encoder."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ml_collections import ConfigDict

from caem_jax import files
from caem_jax.config import parts
from caem_jax.config.keys import Settings, fill, key
from caem_jax.data import sources
from caem_jax.data.text_features import StoredText
from caem_jax.data.vocabulary import Tokeniser, Vocabulary
from caem_jax.data.whole_sentences import WholeSentences
from caem_jax.encoders.directions import Directions, require_same_width, warn_of_cut
from caem_jax.encoders.protocols import SentenceEncoder
from caem_jax.errors import CaemError
from caem_jax.readers.annotations import Query
from caem_jax.readers.features import Features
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
        on_resume="same content",
        at_inference=True,
    )
    features: str = key(
        "data.text_features",
        "",
        "A folder or HDF5 file of each query's features, by its id, in place of encoding the annotations' sentences.",
        **sources.DATA_FILE,
    )
    unit: str = key(
        "data.text_unit",
        "word",
        "What a pretrained encoder gives: each word alone, tokens in their sentence, or only the sentence's direction.",
        choices=("word", "sentence", "direction"),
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
        return bool(self.features or parts.is_import_path(self.encoder) or (self.unit != "word" and self.encoder))


def words_of(sentences: Iterable[str], tokenise: Tokeniser = tokenise) -> set[str]:
    return {word for sentence in sentences for word in tokenise(sentence)}


def sentence_encoder(config: ConfigDict, revision: str | None = None) -> Any:
    if not (name := TextSettings.of(config).encoder):
        raise CaemError(
            "This model read its queries from data.text_features, and has no encoder for new ones. "
            "Name the one that made those features with --config.data.text_encoder."
        )
    if parts.is_import_path(name):
        return fill(parts.named("data.text_encoder", name), config)
    from caem_jax.encoders.loading import load_text_encoder

    return load_text_encoder(name, revision)


def _whole_sentences(
    settings: TextSettings,
    make_encoder: Callable[[], SentenceEncoder],
    description: dict[str, Any],
    queries: Sequence[Query],
    width: int | None = None,
) -> WholeSentences:
    """It already holds the `queries`, and has the encoder for others."""

    def in_unit(encoder: SentenceEncoder) -> SentenceEncoder:
        # Stored features alone cannot say what the generic sentences' vectors are.
        return Directions(encoder, centred=bool(description["model"])) if settings.unit == "direction" else encoder

    vocabulary = WholeSentences(lambda: in_unit(make_encoder()), width)
    sentences = [query.sentence for query in queries]
    if sentences and settings.features:
        with contextlib.closing(StoredText(files.absolute(settings.features), queries, make_encoder)) as stored:
            vocabulary.keep(sentences, encoder=in_unit(stored))
    elif sentences:
        # Nothing tells when a user's encoder has changed, so its vectors are not kept on disk.
        is_own = parts.is_import_path(settings.encoder)
        vocabulary.keep(sentences, None if is_own else [description["revision"], settings.unit])
        warn_of_cut(vocabulary, sentences)
    return vocabulary


def load_text(
    config: ConfigDict, queries: Sequence[Query], features: Features | None = None, width: int | None = None
) -> tuple[Vocabulary, dict[str, Any] | None]:
    """What a model needs to read these queries, and the text encoder's name and revision if there is one.

    Where sentences must lie in the space of the video's `features`, `width` is theirs.
    """
    settings = TextSettings.of(config)
    if not settings.reads_sentences:
        if features:
            made_by = (features.extractor or {}).get("model", "NAME")
            raise CaemError(
                f"Comparing sentences with {features.name} needs the text tower of the model that made those features. "
                f"Give --config.data.text_encoder={made_by}. For features without one, such as I3D, train :curves."
            )
        return load_vocabulary(config, words_of((query.sentence for query in queries), settings.tokenise))
    make_encoder = functools.cache(lambda: sentence_encoder(config))
    description = {"model": parts.class_name(settings.encoder), "revision": "own"}
    if settings.encoder and not parts.is_import_path(settings.encoder):
        description = dict(make_encoder().description)
        if features and width:
            require_same_width(settings.encoder, make_encoder().width, features.location, width)
    vocabulary = _whole_sentences(settings, make_encoder, description, queries)
    if features and width:
        require_same_width(settings.features or settings.encoder, vocabulary.vectors.shape[1], features.location, width)
    return vocabulary, description | ({"features": vocabulary.digest} if settings.features else {})


def load_vocabulary(config: ConfigDict, wanted: set[str]) -> tuple[Vocabulary, dict[str, Any] | None]:
    """Vectors for the wanted words, and the text encoder's name and revision if one made them."""
    settings = TextSettings.of(config)
    if not settings.encoder:
        table = load_word_vectors(sources.word_vectors_path(config), wanted, settings.extra_words)
        return Vocabulary(*table, tokenise=settings.tokenise), None
    if settings.reads_sentences:
        return load_text(config, ())
    from caem_jax.encoders.text_encoder import TextEncoder

    encoder, words = TextEncoder(settings.encoder), sorted(wanted)
    table = cached([encoder.description, words], lambda: WordVectors(words, encoder.encode(words)))
    return Vocabulary(*table, encoder.encode, settings.tokenise), encoder.description


def saved_vocabulary(saved: SavedModel, queries: Sequence[Query] = ()) -> Vocabulary:
    """A text encoder is loaded only when a new query needs it. `queries` are those of a split that will be scored."""
    settings, description = TextSettings.of(saved.config), saved.text_encoder
    if description is None:
        return Vocabulary(saved.words, saved.word_vectors, tokenise=settings.tokenise)
    if settings.reads_sentences:
        revision = description["revision"] if description["model"] else None
        make_encoder = functools.cache(lambda: sentence_encoder(saved.config, revision))
        if parts.is_import_path(settings.encoder):
            make_encoder()  # A missing class is reported at once.
        if not description["model"] and not settings.features:
            description = description | {"revision": [make_encoder().description, "not centred"]}
        return _whole_sentences(settings, make_encoder, description, queries, saved.sizes.word_width)

    @functools.cache
    def encoder() -> Any:
        from caem_jax.encoders.text_encoder import TextEncoder

        return TextEncoder(settings.encoder or description["model"], description["revision"])

    return Vocabulary(saved.words, saved.word_vectors, lambda words: encoder().encode(words), settings.tokenise)
