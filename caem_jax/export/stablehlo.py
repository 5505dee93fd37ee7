"""The inference function with its weights, serialised by `jax.export` for CPU, CUDA and TPU."""

import jax
import jax.numpy as jnp
from jax import Array

from caem_jax import files
from caem_jax.batch import Text, TimedVideo, Video
from caem_jax.data.words import TextSettings
from caem_jax.inference.ranking import Ranking
from caem_jax.models.build import blank_inputs, build_model
from caem_jax.models.saved import restore_model
from caem_jax.storage.model_folder import SavedModel

PLATFORMS = ("cpu", "cuda", "tpu")


def export_stablehlo(saved: SavedModel, path: files.PathLike) -> None:
    """Any batch size; queries are padded to `data.max_words`. docs/exports.md lists the arguments."""
    params, caf = restore_model(saved)[1], Ranking.of(saved.config)
    model = build_model(saved.config, saved.sizes, platform="any")

    def propose(
        tokens: Array, token_count: Array, vectors: Array, word_count: Array, characters: Array, *seconds: Array
    ) -> tuple[Array, Array]:
        text = Text(vectors, word_count, characters, jnp.full((tokens.shape[0], 1), -1))
        video = TimedVideo(tokens, token_count, *seconds) if seconds else Video(tokens, token_count)
        branches = model.apply({"params": jax.tree.map(jnp.asarray, params)}, video, text, method="propose")
        spans, scores = caf.fused(branches)  # type: ignore[arg-type]
        return jnp.clip(spans, 0, 1), jnp.asarray(scores)

    video, text = blank_inputs(model, saved.sizes, words=TextSettings.of(saved.config).max_words)
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = [jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in (*video[:2], *text[:3], *video[2:])]
    files.write_bytes(path, bytes(jax.export.export(jax.jit(propose), platforms=PLATFORMS)(*shapes).serialize()))
