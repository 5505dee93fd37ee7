"""Assembles what a run reads: the checked corpus, its words, the prepared videos and the batches."""

import dataclasses
import functools
from typing import Any

from ml_collections import ConfigDict

from caem_jax import files
from caem_jax.config import parts, schema
from caem_jax.config.flat import flatten
from caem_jax.data.corpus import Corpus, load_corpus, require_trainable
from caem_jax.data.vocabulary import Sentences, Vocabulary
from caem_jax.data.words import TextSettings, load_text
from caem_jax.evaluation.zero_shot import is_aligned, warn_of_different_spaces
from caem_jax.inputs.assembly import batch_settings, video_store
from caem_jax.inputs.pipeline import TrainBatches
from caem_jax.models.build import ModelSettings
from caem_jax.storage.model_folder import Sizes


@dataclasses.dataclass(frozen=True)
class TrainingData:
    corpus: Corpus
    vocabulary: Vocabulary
    text_encoder: dict[str, Any] | None

    @classmethod
    def load(cls, config: ConfigDict) -> "TrainingData":
        corpus = load_corpus(config)
        require_trainable(corpus)
        shared = (corpus.features, corpus.scan.width) if is_aligned(config) else ()
        data = cls(corpus, *load_text(config, corpus.usable_queries(), *shared))
        if shared:
            warn_of_different_spaces(corpus, data.vocabulary)
        return data

    def fingerprints(self) -> dict[str, str]:
        # An encoder's last bits differ between machines, so its revision stands for its vectors.
        words = (
            self.text_encoder.get("features", self.text_encoder["revision"])
            if self.text_encoder
            else files.digest_bytes(self.vocabulary.vectors.tobytes())
        )
        splits = files.digest({split: sorted({q.video for q in own}) for split, own in self.corpus.splits.items()})
        found = self.corpus.fingerprints() | {"word_vectors": words, "splits": splits}
        if classes := schema.named_classes(flatten(self.corpus.config.to_dict())):
            found["code"] = parts.code_digest(classes)
        return found

    @functools.cached_property
    def _sentences(self) -> Sentences:
        train = (query.sentence for query in self.corpus.splits["train"])
        return Sentences(train, self.vocabulary, TextSettings.of(self.corpus.config).max_words)

    @property
    def sizes(self) -> Sizes:
        classes = ModelSettings.of(self.corpus.config).word_classes or len(self._sentences.words)
        return Sizes(self.corpus.scan.width, self.vocabulary.vectors.shape[1], classes)

    def open(self) -> tuple[Sizes, TrainBatches]:
        """Prepares the TFDS data set if that is still to do."""
        from caem_jax.data import builders

        corpus, config, sizes = self.corpus, self.corpus.config, self.sizes
        store = video_store(config, sizes, builders.open_prepared(corpus), len(corpus.scan.rows))
        return sizes, TrainBatches(corpus.splits["train"], self._sentences, store, batch_settings(config, sizes))
