"""Where a model's queries get their vectors: from a file of word vectors, a text encoder or stored features."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from caem_jax import files
from caem_jax.data import benchmarks, downloads
from caem_jax.data.benchmarks import Benchmark
from caem_jax.data.sources import DATA_FILE, downloads_folder
from caem_jax.data.vocabulary import QueryVectors, Tokeniser, Vocabulary, WholeSentences
from caem_jax.encoders.loading import load_text_encoder
from caem_jax.encoders.protocols import EncodedSentences, SentenceEncoder
from caem_jax.encoders.queries import GENERIC_SENTENCES, Directions, require_same_width, warn_of_cut
from caem_jax.errors import CaemError, argument, quoted, some_of
from caem_jax.keys import Part, class_name, key, same_as
from caem_jax.readers import stores
from caem_jax.readers.annotations import Query
from caem_jax.readers.features import Features
from caem_jax.readers.stores import read_rows, reading
from caem_jax.readers.word_vectors import TOKENISERS, WordVectors, cached, load_word_vectors

TOKENS = "last_hidden_state"
SENTENCE = "pooler_output"


class StoredText(SentenceEncoder):
    """Looks the queries' sentences up by their ids. `other` makes the encoder for any further sentence."""

    def __init__(self, path: files.Path, queries: Sequence[Query], other: Callable[[], SentenceEncoder]) -> None:
        self._path = path
        self._other = other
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
        widths = {(own.shape[1], len(whole)) for own, whole in zip(tokens, wholes, strict=True)}
        if len(widths) > 1:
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
                found = [key for key in (TOKENS, SENTENCE) if key in named]
                if not found:
                    raise CaemError(
                        f"{source} holds {some_of(list(named))}. Name the tokens' vectors {TOKENS}, "
                        f"and the sentence's {SENTENCE}."
                    )
                arrays = [read_rows(named[key], source) for key in found]
        return arrays[0], arrays[-1].mean(axis=0)


# Models that were stored without their generic sentences learnt with these.
_FORMER_GENERIC_SENTENCES = tuple(
    f"{someone} {does}"
    for someone in ("a person", "someone")
    for does in (
        *(f"{verb} something" for verb in ("does", "holds", "looks at", "uses", "takes", "touches", "has")),
        *("puts something somewhere", "starts doing something", "is doing a thing", "moves", "goes somewhere"),
        *("is somewhere", "is there", "is in a place", "is seen"),
    )
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextSettings:
    benchmark: Part[Benchmark] = same_as("data.benchmark")
    word_vectors: str = key("data.word_vectors", "", "A file of word vectors. Empty downloads GloVe.", **DATA_FILE)
    encoder: Part[SentenceEncoder] = key(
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
        **DATA_FILE,
    )
    as_moment_detr: bool = same_as("data.as_moment_detr", True)
    unit: str = key(
        "data.text_unit",
        "word",
        "What a pretrained encoder gives: each word alone, tokens in their sentence, or only the sentence's direction.",
        choices=("word", "sentence", "direction"),
    )
    generic_sentences: str = key(
        "data.generic_sentences",
        "; ".join(GENERIC_SENTENCES),
        "Sentences that say nothing, joined by semicolons. A direction is a sentence's vector without their mean.",
        formerly="; ".join(_FORMER_GENERIC_SENTENCES),
    )
    generic_part: str = key(
        "data.generic_part",
        "own",
        "How much of that mean is taken out: as much as the sentence has of it, or the whole.",
        choices=("own", "whole"),
        formerly="whole",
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
        return bool(self.features or self.encoder.is_own or (self.unit != "word" and self.encoder.name))

    def word_vectors_path(self) -> files.Path:
        if path := self.word_vectors or self.benchmark.make().files().get("word_vectors"):
            return files.absolute(path)
        return downloads.fetch(benchmarks.GLOVE, downloads_folder(), "data.word_vectors")

    def make_encoder(self, revision: str | None = None) -> Any:
        if not self.encoder.name:
            raise CaemError(
                "This model read its queries from data.text_features, and has no encoder for new ones. Name the one "
                f"that made those features with {argument('data.text_encoder')}."
            )
        return self.encoder.make() if self.encoder.is_own else load_text_encoder(self.encoder.name, revision)


def words_of(queries: Iterable[Query], tokenise: Tokeniser) -> list[str]:
    """Absent queries add none, so that they never change a model."""
    return sorted({word for query in queries if not query.absent for word in tokenise(query.sentence)})


def load_text(settings: TextSettings, queries: Sequence[Query]) -> tuple[QueryVectors, dict[str, Any] | None]:
    """What a new model needs to read these queries, and the text encoder's name and revision if there is one."""
    if settings.reads_sentences:
        return load_sentences(settings, queries)
    words = words_of(queries, settings.tokenise)
    if not settings.encoder.name:
        table = load_word_vectors(settings.word_vectors_path(), set(words), settings.extra_words)
        return Vocabulary(*table, settings.max_words, settings.tokenise), None
    tower = settings.make_encoder()  # Each word is encoded alone, so any word has a vector.
    table = cached([tower.description, words], lambda: WordVectors(words, tower.sentence_vectors(words)))
    return Vocabulary(*table, settings.max_words, settings.tokenise, tower.sentence_vectors), tower.description


def load_sentences(
    settings: TextSettings, queries: Sequence[Query], space: tuple[Features, int] | None = None
) -> tuple[WholeSentences, dict[str, Any]]:
    """As `load_text`. With `space`, the sentences must lie in the space of those features, which have that width."""
    if space and not settings.reads_sentences:
        made_by = (space[0].extractor or {}).get("model", "NAME")
        raise CaemError(
            f"Comparing sentences with {space[0].name} needs the text tower of the model that made those features. "
            f"Give {argument('data.text_encoder', made_by)}. For features without one, such as I3D, train :curves."
        )
    name = settings.encoder.name
    make_encoder = functools.cache(settings.make_encoder)
    description = {"model": class_name(name), "revision": "own"}
    if name and not settings.encoder.is_own:
        description = dict(make_encoder().description)
        if space:  # before anything is encoded
            require_same_width(name, make_encoder().width, space[0].location, space[1])
    text = _whole_sentences(settings, make_encoder, description, queries)
    if space:
        require_same_width(settings.features or name, text.width, space[0].location, space[1])
    if settings.features:
        vectors = text.sentence_vectors(sorted({query.sentence for query in queries if not query.absent}))
        description["features"] = files.digest_bytes(vectors.tobytes())
        text.is_scaled = settings.as_moment_detr
    return text, description


def restore_text(
    settings: TextSettings,
    words: list[str],
    vectors: Float[np.ndarray, "vocabulary embedding"],
    description: dict[str, Any] | None,
    queries: Sequence[Query] = (),
) -> QueryVectors:
    """What a saved model needs. Its text encoder is loaded only when a query needs it, and `queries` are read now."""
    if description is None:
        return Vocabulary(words, vectors, settings.max_words, settings.tokenise)
    if not settings.reads_sentences:
        name = settings.encoder.name or description["model"]
        tower = functools.cache(lambda: load_text_encoder(name, description["revision"]))
        return Vocabulary(
            words, vectors, settings.max_words, settings.tokenise, lambda new: tower().sentence_vectors(new)
        )
    revision = description["revision"] if description["model"] else None
    make_encoder = functools.cache(lambda: settings.make_encoder(revision))
    if settings.encoder.is_own:
        make_encoder()  # A missing class is reported at once.
    if not description["model"] and not settings.features:
        cache_key = [make_encoder().description, "not centred"]
        return _whole_sentences(
            settings, make_encoder, description | {"revision": cache_key}, queries, vectors.shape[1]
        )
    return _whole_sentences(settings, make_encoder, description, queries, vectors.shape[1])


def _whole_sentences(
    settings: TextSettings,
    make_encoder: Callable[[], SentenceEncoder],
    description: dict[str, Any],
    queries: Sequence[Query],
    width: int = 0,
) -> WholeSentences:
    """It already holds the `queries`, and has the encoder for others."""

    # Stored features alone cannot say what the generic sentences' vectors are.
    generic = [each.strip() for each in settings.generic_sentences.split(";") if each.strip() and description["model"]]

    def in_unit(encoder: SentenceEncoder) -> SentenceEncoder:
        return Directions(encoder, generic, settings.generic_part) if settings.unit == "direction" else encoder

    text = WholeSentences(lambda: in_unit(make_encoder()), settings.max_words, width)
    # A model that learnt on stored features gets its encoder's vectors in the same way.
    text.is_scaled = settings.as_moment_detr and "features" in description
    sentences = [query.sentence for query in queries]
    if sentences and settings.features:
        with contextlib.closing(StoredText(files.absolute(settings.features), queries, make_encoder)) as stored:
            text.keep(sentences, encoder=in_unit(stored))
    elif sentences:
        # Nothing tells when a user's encoder has changed, so its vectors are not kept on disk.
        cache_key = [description["revision"], settings.unit, generic, settings.generic_part]
        text.keep(sentences, None if settings.encoder.is_own else cache_key)
        warn_of_cut(text.too_long, sentences)
    return text
