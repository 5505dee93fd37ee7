"""Opens a trained model as a plain Flax module, for the user's own JAX code."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from caem_jax import files
from caem_jax.backbones.counterfactual import Counterfactual, predictions_of
from caem_jax.backbones.matcher import Matcher
from caem_jax.batch import CHARACTERS_PER_WORD, Text, Video
from caem_jax.config.settings import RankingSettings
from caem_jax.data.pooling import pool, running_sums
from caem_jax.encoders.queries import require_sentences
from caem_jax.errors import CaemError
from caem_jax.inference.grounder import checked_sentences, padded_text
from caem_jax.paper.caf import CAEM, Output, fuse, require_inputs
from caem_jax.readers.stores import as_rows
from caem_jax.storage.model_folder import read_saved_model, restore_model


class OtherRecipe(Counterfactual):
    """A network that is not the paper's, called as `CAEM` is."""

    ranking: RankingSettings = RankingSettings()

    def __call__(self, clips: Any, words: Any, word_counts: Any) -> Output:  # type: ignore[override]
        require_inputs(self.backbone.sampling.tokens, clips, words, word_counts)
        video = Video(clips, jnp.full(clips.shape[0], clips.shape[1]))
        characters = jnp.zeros((*words.shape[:2], CHARACTERS_PER_WORD), jnp.uint8)
        text = Text(words, word_counts, characters, jnp.full((words.shape[0], 1), -1))
        branches = predictions_of(self.backbone, super().__call__(video, text)).proposals
        return Output.of(fuse(branches, self.ranking.weight, self.ranking.offsets), branches, self.ranking.nms)


def load_model(path: files.PathLike) -> tuple[nn.Module, dict[str, Any], Callable[..., tuple[Any, Any, Any]]]:
    """Opens a trained model as a Flax module. It sees each video whole, where `Grounder` lays windows over a long one.

    Args:
        path: A run folder or a model folder.

    Returns:
        `(model, variables, inputs)`. For the paper's network, `model` is a `CAEM`. `inputs(sentences, features)` gives
        `clips`, `words` and `word_counts` as in training, from a list of sentences and, for each, its video's feature
        rows [rows, width]. One such array serves all sentences.

    Example:
        model, variables, inputs = caem_jax.load_model("runs/demo")
        output = model.apply(variables, *inputs(["a person opens the door"], [features]))
    """
    saved = read_saved_model(path)
    settings = saved.settings
    if settings.model.backbone.is_own:
        raise CaemError(f"The model in {path} has a backbone of your own. Open it with caem_jax.Grounder.load.")
    trained, params = restore_model(saved)
    sampling = trained.backbone.sampling
    if sampling.timed or sampling.kind == "padded" or saved.sizes.footage.window:
        raise CaemError(
            f"The model in {path} needs more than clips and words, such as a video's length or its windows. "
            "Open it with caem_jax.Grounder.load."
        )
    text = saved.text()

    def clips_of(features: Any, source: str) -> np.ndarray:
        rows = as_rows(features, source)
        saved.require_width(rows.shape[1], source)
        return pool(running_sums(rows, settings.data.center), sampling)[0]

    def inputs(sentences: Sequence[str], features: Any) -> tuple[Any, Any, Any]:
        require_sentences(sentences)
        videos = [features] if getattr(features, "ndim", None) == 2 else features
        if not len(sentences) or len(videos) not in (1, len(sentences)):
            raise CaemError(f"features holds {len(videos)} videos for {len(sentences)} sentences. Give one for each.")
        clips = np.stack([clips_of(video, f"features[{number}]") for number, video in enumerate(videos)])
        words = padded_text(text, checked_sentences(text, sentences), np.arange(len(sentences)))
        return clips.repeat(len(sentences) // len(clips), axis=0), words.vectors, words.length

    return _module(trained, settings.ranking), {"params": jax.device_put(params)}, inputs


def _module(trained: Counterfactual, ranking: RankingSettings) -> nn.Module:
    backbone = trained.backbone
    if not (isinstance(backbone, Matcher) and backbone.is_the_papers and ranking.offsets == "average"):
        return OtherRecipe(backbone, trained.branches, trained.dtype, ranking=ranking)
    shared = ("hidden", "layers", "heads", "feed_forward", "head_hidden", "embedding", "word_classes", "dropout")
    return CAEM(
        **{name: getattr(backbone, name) for name in shared},
        tokens=backbone.clips + 1,
        branches=trained.branches,
        weight=ranking.weight,
        offsets=backbone.offsets,
        nms=ranking.nms,
        dtype=trained.dtype,
    )
