"""What the pretrained towers share: tokenising, batching, preprocessing, and reading weights late."""

import abc
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, UInt8
from tqdm import tqdm

from caem_jax.encoders.pretrained import Pretrained
from caem_jax.encoders.protocols import EncodedSentences, SentenceEncoder
from caem_jax.encoders.transformer import MatmulType, Weights
from caem_jax.errors import CaemError

BATCH = 8
_SHORTEST_PADDING = 16
# By logit_scale and logit_bias, so that a copy in a folder counts and a retrained model does not.
MATCH_LEVELS = {(4.7245, -16.7717): 0.062}  # google/siglip2-base-patch16-224
_SPELT_OUT = 3  # A word in tokens of so few letters, on average, is in no language that the tokenizer has met.


class TextTower(SentenceEncoder):
    """A pretrained text encoder. Its weights are read when it first encodes.

    Attributes:
        description: The checkpoint's "model" and "revision".
        width: The width of a sentence's vector.
        token_width: The width of a token's vector.
        length: The most tokens that it reads of a sentence, with those that mark its start and end.
    """

    width: int
    token_width: int
    length: int
    _table = "text_model.embeddings.token_embedding.weight"

    def __init__(self, pretrained: Pretrained, dtype: str | None = "float32") -> None:
        self._pretrained = pretrained
        self._matmul = MatmulType(dtype)
        self.description = pretrained.description

    def encode(self, sentences: Sequence[str]) -> EncodedSentences:
        """Token vectors are padded with zeros to the longest sentence. A sentence past `length` is cut."""
        return self._encode(sentences, keep_tokens=True)

    def sentence_vectors(self, sentences: Sequence[str]) -> Float[np.ndarray, "batch width"]:
        """As `encode(sentences).sentence`, without the memory that token vectors take."""
        return self._encode(sentences, keep_tokens=False).sentence

    def too_long(self, sentences: Sequence[str]) -> list[str]:
        """The sentences that `encode` cuts."""
        return [sentence for sentence in sentences if len(self._token_ids(sentence)) > self.length]

    @functools.cached_property
    def match_level(self) -> float | None:
        names = ("logit_scale", "logit_bias")
        if not set(names) <= set(self._pretrained.names()):
            return None
        scale, bias = (round(self._pretrained.tensor(name).item(), 4) for name in names)
        return MATCH_LEVELS.get((scale, bias))

    @property
    def wording(self) -> str | None:
        return None if self.match_level is None else "this is a photo of a {}."

    def knows_words(self, sentence: str) -> bool:
        """Only words of plain Latin letters are judged, since other scripts take more tokens."""
        words = re.findall(r"\w+", sentence)
        unknown = [word for word in words if word.isascii() and word.isalpha() and self._is_spelt_out(word)]
        unknown += filter(str.isdecimal, words)  # A bare number describes no picture, and comes close to many.
        return 2 * sum(map(len, unknown)) <= sum(map(len, words))

    def _is_spelt_out(self, word: str) -> bool:
        tokens = len(self._token_ids(f"a {word}")) - len(self._token_ids("a"))
        return tokens > 1 and len(word) <= _SPELT_OUT * tokens

    def _encode(self, sentences: Sequence[str], keep_tokens: bool) -> EncodedSentences:
        # A sentence that is cut keeps the token that ends it.
        ids = [[*row[:-1][: self.length - 1], row[-1]] for row in map(self._token_ids, sentences)]
        lengths = np.array([len(row) for row in ids], int)
        longest = int(lengths.max(initial=0)) if keep_tokens else 0
        tokens = np.zeros((len(ids), longest, self.token_width), np.float32)
        vectors = np.zeros((len(ids), self.width), np.float32)
        order = np.argsort(lengths, kind="stable")
        size = _batch_size(len(ids))
        for first in tqdm(range(0, len(ids), size), "Encoding text", delay=2, disable=None, leave=False):
            rows = np.resize(order[first : first + size], size)
            mask = np.arange(self._padded_length(int(lengths[rows].max())))[None] < lengths[rows, None]
            padded = np.full(mask.shape, self._padding_id())
            padded[mask] = np.concatenate([ids[row] for row in rows])
            in_context, vectors[rows] = self.encode_ids(padded, mask)
            tokens[rows, : mask.shape[1]] = (in_context * mask[..., None])[:, :longest]
        return EncodedSentences(tokens, np.arange(longest)[None] < lengths[:, None], vectors)

    def encode_ids(
        self, ids: Int[np.ndarray, "batch tokens"], mask: Bool[np.ndarray, "batch tokens"]
    ) -> tuple[Float[np.ndarray, "batch tokens width"], Float[np.ndarray, "batch sentence_width"]]:
        """Token vectors and sentence vectors, from padded token ids."""
        embedded = self._pretrained.look_up(self._table, ids)
        with self._matmul.precision():
            return jax.device_get(self._apply(*jax.device_put((embedded, mask))))

    @abc.abstractmethod
    def _apply(
        self, embedded: Float[Array, "batch tokens hidden"], mask: Bool[Array, "batch tokens"]
    ) -> tuple[Float[Array, "batch tokens hidden"], Float[Array, "batch width"]]:
        """Token vectors and sentence vectors, from the rows of the embedding table."""

    def _read_weights(self) -> Weights:
        return self._pretrained.weights("text", without=self._table)

    @functools.cached_property
    def _weights(self) -> Weights:
        return jax.device_put(self._matmul.with_kernels(self._read_weights()))

    def _padded_length(self, longest: int) -> int:
        """Powers of two, so that few shapes are compiled."""
        return min(max(_SHORTEST_PADDING, 1 << (longest - 1).bit_length()), self.length)

    def _padding_id(self) -> int:
        return 0

    def _token_ids(self, sentence: str) -> list[int]:
        return self._tokenizer.encode(as_utf8(sentence)).ids

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self._pretrained.tokenizer()


def _batch_size(sentences: int) -> int:
    """A search waits for its one query and that query's few pairs of further sentences, so those are not padded."""
    is_search = sentences == 1 or (sentences % 2 == 0 and sentences < 2 * BATCH)
    return max(sentences, 1) if is_search else BATCH


def as_utf8(text: str) -> str:
    """Tokenizers refuse the lone surrogates that stand for a command line's undecodable bytes."""
    return text.encode(errors="replace").decode()


_FRAMES_ON_A_CPU = 8
_FRAMES_ON_AN_ACCELERATOR = 32
_BICUBIC = 3  # Pillow's number for it, which preprocessor_config.json uses too.


class VisionTower(abc.ABC):
    """A pretrained image encoder. Its weights are read when it first encodes.

    Args:
        pretrained: The checkpoint.
        dtype: The type of matrix multiplications. The default is bfloat16 where the hardware has it, else float32.
    """

    width: int

    def __init__(self, pretrained: Pretrained, dtype: str | None = None) -> None:
        self._pretrained = pretrained
        self._matmul = MatmulType(dtype)
        self._preprocessing = pretrained.settings("preprocessor_config.json")
        self._resample = self._preprocessing.get("resample", _BICUBIC)

    @abc.abstractmethod
    def prepare(self, picture: Any) -> UInt8[np.ndarray, "size size 3"]:
        """Resizes and crops an upright RGB `PIL.Image`. It runs on the thread that decodes."""

    def encode(self, frames: UInt8[np.ndarray, "batch size size 3"]) -> Float[np.ndarray, "batch width"]:
        with self._matmul.precision():
            is_even = len(frames) % jax.local_device_count() == 0
            rows = np.array(self._apply(jax.device_put(frames, _over_local_devices(split=is_even))))
        if not np.isfinite(rows).all():
            model = self._pretrained.description["model"]
            raise CaemError(f"{model} gives rows that are not finite, so its weights are damaged. Download it again.")
        return rows

    def batch_size(self, wanted: int | None) -> int:
        """At least as many frames, so that each local device gets an equal part."""
        devices = jax.local_device_count()
        usual = _FRAMES_ON_A_CPU if jax.default_backend() == "cpu" else _FRAMES_ON_AN_ACCELERATOR * devices
        return math.ceil((wanted or usual) / devices) * devices

    @abc.abstractmethod
    def _apply(self, frames: UInt8[Array, "batch size size 3"]) -> Float[Array, "batch width"]: ...

    def _read_weights(self) -> Weights:
        return self._pretrained.weights("vision")

    @functools.cached_property
    def _weights(self) -> Weights:
        return jax.device_put(self._matmul.with_kernels(self._read_weights()), _over_local_devices(split=False))


def _over_local_devices(split: bool) -> jax.sharding.Sharding:
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), "frames")
    return jax.sharding.NamedSharding(mesh, jax.P("frames") if split else jax.P())
