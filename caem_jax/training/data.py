"""Assembles what a run reads: the checked corpus, its words, the prepared videos and the batches."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from caem_jax import files
from caem_jax.data.corpus import Corpus, load_corpus, require_trainable
from caem_jax.data.vocabulary import Sentences, Vocabulary
from caem_jax.data.words import load_vocabulary, words_of
from caem_jax.inputs.assembly import batch_settings, video_store
from caem_jax.inputs.pipeline import TrainBatches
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
        return cls(corpus, *load_vocabulary(config, words_of(query.sentence for query in corpus.queries())))

    def fingerprints(self) -> dict[str, str]:
        # An encoder's last bits differ between machines, so its revision stands for its vectors.
        words = (
            self.text_encoder["revision"]
            if self.text_encoder
            else files.digest_bytes(self.vocabulary.vectors.tobytes())
        )
        return self.corpus.fingerprints() | {"word_vectors": words}

    def open(self) -> tuple[Sizes, TrainBatches]:
        """Prepares the TFDS data set if that is still to do."""
        from caem_jax.data import builders

        corpus, config = self.corpus, self.corpus.config
        train = corpus.splits["train"]
        sentences = Sentences((query.sentence for query in train), self.vocabulary, config.data.max_words)
        sizes = Sizes(
            corpus.scan.width,
            self.vocabulary.vectors.shape[1],
            config.model.word_classes or len(sentences.words),
        )
        store = video_store(config, sizes, builders.open_prepared(corpus), len(corpus.scan.rows))
        return sizes, TrainBatches(train, sentences, store, batch_settings(config, sizes))
