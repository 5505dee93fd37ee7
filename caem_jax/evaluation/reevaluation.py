"""Runs a saved model on its own data or on other data, straight from the feature files."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from caem_jax import devices
from caem_jax.data.corpus import Corpus, CorpusSettings
from caem_jax.data.sources import Sources, word_vectors_path
from caem_jax.data.sums import Sums, running_sums
from caem_jax.data.vocabulary import Vocabulary
from caem_jax.data.words import load_text, saved_vocabulary, words_of
from caem_jax.errors import CaemError, some_of
from caem_jax.evaluation.evaluator import Evaluator
from caem_jax.evaluation.provenance import corpus_for, notes_on_data, seen_in_training
from caem_jax.evaluation.results import Results, chosen_splits, evaluate_splits, shift_notes
from caem_jax.evaluation.shifted_corpus import shifted
from caem_jax.inference.grounder import require_width, with_inference_overrides
from caem_jax.inputs.assembly import InputSettings, video_store
from caem_jax.models.build import Params
from caem_jax.models.saved import restore_model
from caem_jax.storage.model_folder import SavedModel

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Reevaluation:
    saved: SavedModel
    corpus: Corpus
    evaluator: Evaluator
    params: Params
    notes: Sequence[str] = ()
    shift: float = 0.0

    @classmethod
    def open(cls, saved: SavedModel, overrides: Mapping[str, Any], shift: float = 0.0) -> "Reevaluation":
        """`shift` is the seconds of noise that go in front of each video."""
        trained_on, saved = Sources.of(saved.config), with_inference_overrides(saved, overrides)
        if Sources.of(saved.config).annotations != trained_on.annotations:
            # The ids of other annotations would find the features of the wrong sentences.
            for_others = {"data.split_names": "open", "data.text_features": ""}
            saved = with_inference_overrides(
                saved, {name: x for name, x in for_others.items() if name not in overrides}
            )
        config = saved.config
        placement = devices.Placement(
            -(-InputSettings.of(config).batch_size // jax.device_count()) * jax.device_count()
        )
        corpus = corpus_for(saved, trained_on)
        notes = notes_on_data(saved, corpus) + shift_notes(shift)
        if shift:
            corpus = shifted(corpus, shift)
        require_width(saved, corpus.scan.width, corpus.features.location)
        vocabulary = _vocabulary(saved, corpus, reread="data.word_vectors" in overrides)
        (model, params), center = restore_model(saved), CorpusSettings.of(config).center

        def read(video: str) -> Sums:
            return running_sums(corpus.features.read(video), center)

        evaluator = Evaluator(
            config,
            model,
            video_store(config, saved.sizes, read, len(corpus.scan.rows)),
            vocabulary,
            placement,
        )
        return cls(saved, corpus, evaluator, jax.device_put(params, placement.replicated), notes, shift)

    def splits(self, asked: Sequence[str]) -> list[str]:
        """The asked splits, or else every test split."""
        return chosen_splits(self.corpus, asked, self.shift)

    def evaluate(self, asked: Sequence[str] = ()) -> Results:
        results = evaluate_splits(self.evaluator, self.params, self.corpus, self.splits(asked))
        results.metrics["notes"] += self.notes
        results.metrics.update(seen_in_training(self.saved, self.corpus, results), shift=self.shift)
        if selection := self.saved.origin.get("selection"):
            results.metrics["selection"] = selection
        return results


def _vocabulary(saved: SavedModel, corpus: Corpus, reread: bool) -> Vocabulary:
    queries, sentences = corpus.usable_queries(), corpus.sentences()
    vocabulary = load_text(saved.config, queries)[0] if reread else saved_vocabulary(saved, queries)
    if (width := vocabulary.vectors.shape[1]) != saved.sizes.word_width:
        path = word_vectors_path(saved.config)
        raise CaemError(
            f"{path}: vectors of {width} numbers, but the model needs {saved.sizes.word_width}. Give those of training."
        )
    if unknown := vocabulary.unknown(sorted(words_of(sentences, vocabulary.tokenise))):
        logger.info("%d words have no vector: %s", len(unknown), some_of(unknown))
    return vocabulary
