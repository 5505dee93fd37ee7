"""A model in other formats: NumPy, StableHLO, and to and from the authors' PyTorch state dict."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array

from caem_jax import files, tensors
from caem_jax.backbones.build import ModelSettings, blank_inputs, build_model, param_shapes
from caem_jax.backbones.counterfactual import BRANCH_NAMES
from caem_jax.backbones.release import position_table
from caem_jax.batch import Sizes, Text, TimedVideo, Video
from caem_jax.config.settings import Settings
from caem_jax.data.text import load_text
from caem_jax.errors import CaemError, argument, some_of
from caem_jax.paper.caf import fuse
from caem_jax.paper.event_map import instant_pairs
from caem_jax.readers.annotations import Query
from caem_jax.storage.model_folder import SavedModel, describe, restore_model


def export_npz(saved: SavedModel, path: files.PathLike) -> None:
    """Each branch's encoder gets its own names. "description" is model.json, as text."""
    arrays = {"description": np.array(json.dumps(describe(saved)))}
    for name, array in saved.weights.items():
        if name.startswith("encoders/"):
            arrays |= {
                branch + name.removeprefix("encoders"): own for branch, own in zip(BRANCH_NAMES, array, strict=False)
            }
        else:
            arrays[name] = array
    with files.atomic_file(path) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


PLATFORMS = ("cpu", "cuda", "tpu")


def export_stablehlo(saved: SavedModel, path: files.PathLike) -> None:
    """Any batch size; queries are padded to `data.max_words`. docs/files.md lists the arguments."""
    _, params = restore_model(saved)
    ranking = saved.settings.ranking
    model = build_model(saved.settings.model, saved.sizes, platform="any")

    def propose(
        tokens: Array, token_count: Array, vectors: Array, word_count: Array, characters: Array, *seconds: Array
    ) -> tuple[Array, Array]:
        text = Text(vectors, word_count, characters, jnp.full((tokens.shape[0], 1), -1))
        video = TimedVideo(tokens, token_count, *seconds) if seconds else Video(tokens, token_count)
        branches: Any = model.apply({"params": jax.tree.map(jnp.asarray, params)}, video, text, method="propose")
        spans, scores = fuse(branches, ranking.weight, ranking.offsets)
        return jnp.clip(spans, 0, 1), jnp.asarray(scores)

    video, text = blank_inputs(model, saved.sizes, words=saved.settings.text.max_words)
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = [jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in (*video[:2], *text[:3], *video[2:])]
    limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or the file would name this user's folders
    try:
        exported = jax.export.export(jax.jit(propose), platforms=PLATFORMS)(*shapes)
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)
    files.write_bytes(path, bytes(exported.serialize()))


StateDict = dict[str, np.ndarray]

PREFIX = "bert_layer."
_BRANCHES = ("vlbert", "ano_vlbert")
_CELL_MASK = "iou_mask_map"
_POSITIONS = "postion_encoding.pos_table"  # so spelt there
_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}
_INPUTS = {
    "video_input": "visual_1x1_object",
    "word_input": "word_mapping",
    "video_norm": "visual_embedding_LayerNorm",
    "word_norm": "text_embedding_LayerNorm",
}
_STACKS = {"video_layers": "vis_encoder", "word_layers": "txt_encoder", "layers": "encoder"}
_IN_A_LAYER = {
    "attention_output": "attention{side}.output.dense",
    "attention_norm": "attention{side}.output.LayerNorm",
    "expand": "intermediate{side}.dense",
    "contract": "output{side}.dense",
    "output_norm": "output{side}.LayerNorm",
}
_HEADS = {
    "word_classifier": "final_mlp",
    "parts": "final_mlp_2",
    "classifier": "final_mlp_3",
    "start": "final_mlp_s",
    "end": "final_mlp_e",
    "centre": "final_mlp_c",
    "query_projection": "project_txt",
    "event_projection": "project_vid",
    "query_concept": "proj_txt_concept",
    "event_concept": "proj_vid_concept",
}


class _Link(NamedTuple):
    """Their tensor, and the slice of our stacked array that it is."""

    theirs: str
    ours: str
    place: tuple[int, ...]
    shape: tuple[int, ...]  # theirs

    @property
    def is_transposed(self) -> bool:
        return self.ours.endswith("kernel")


def _head_name(path: list[str]) -> str:
    # Their layers are numbered within a Sequential, and two heads begin with a dropout.
    place = (3 if "output" in path else 0) + (path[0] in ("word_classifier", "parts"))
    return f"{_HEADS[path[0]]}.{place}.{_LEAVES[path[-1].removeprefix('hidden_')]}"


def _encoder_name(path: list[str], layer: tuple[int, ...]) -> str:
    if path == ["mask"]:
        return "mask_embeddings.weight"
    if not layer:
        return f"{_INPUTS[path[0]]}.{_LEAVES[path[1]]}"
    stack, side, module, leaf = path
    inner = _IN_A_LAYER.get(module, "attention{side}.self." + module).format(side="" if side == "block" else f"_{side}")
    return f"{_STACKS[stack]}.layer.{layer[0]}.{inner}.{_LEAVES[leaf]}"


def _links(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[_Link]:
    for ours, shape in shapes.items():
        part, *path = ours.split("/")
        stacked = 0 if part == "head" else 1 + (path[0] in _STACKS)
        for index in np.ndindex(*shape[:stacked]):
            theirs = _head_name(path) if part == "head" else f"{_BRANCHES[index[0]]}.{_encoder_name(path, index[1:])}"
            own = shape[stacked:]
            yield _Link(theirs, ours, index, (1, *own) if path == ["mask"] else own[::-1])


def _unlearnt(settings: ModelSettings, sizes: Sizes) -> StateDict:
    """Their buffers, and a layer that they store and never use."""
    model: Any = settings.backbone.make()
    mask = np.zeros((model.clips + 1, model.clips + 1), np.float32)
    mask[tuple(instant_pairs(model.clips).T)] = 1
    tensors: dict[str, np.ndarray] = {_CELL_MASK: mask}
    for branch in _BRANCHES:
        tensors[f"{branch}.{_POSITIONS}"] = position_table(model.position_period, model.position_period, model.hidden)
        if sizes.feature_width != model.hidden:
            tensors[f"{branch}.visual_1x1_text.weight"] = np.zeros((model.hidden, sizes.feature_width), np.float32)
            tensors[f"{branch}.visual_1x1_text.bias"] = np.zeros(model.hidden, np.float32)
    return tensors


def export_torch(saved: SavedModel, path: files.PathLike) -> None:
    settings = saved.settings.model
    if settings.backbone.name != "release" or settings.branches != 2:
        raise CaemError(
            f"Only a two-branch :release model fits the authors' layout. Use {argument('format', 'npz')} for this one."
        )
    state = _unlearnt(settings, saved.sizes) | saved.spare_weights
    for link in _links({name: array.shape for name, array in saved.weights.items()}):
        array = saved.weights[link.ours][link.place]
        state[link.theirs] = (array.T if link.is_transposed else array).reshape(link.shape)
    tensors.save_torch(path, {PREFIX + name: array for name, array in state.items()})


def _read_state(path: files.Path) -> StateDict:
    content = tensors.load_torch(path)
    if isinstance(content, dict):
        content = next((content[key] for key in ("state_dict", "model") if isinstance(content.get(key), dict)), content)
    if not isinstance(content, dict) or not all(isinstance(value, np.ndarray) for value in content.values()):
        raise CaemError(f"{path} is not a state dict. Save the model with torch.save(model.state_dict(), ...).")
    return {str(name).removeprefix("module.").removeprefix(PREFIX): array for name, array in content.items()}


def _read_sizes(state: StateDict, path: files.Path) -> tuple[dict[str, Any], Sizes]:
    def size(axis: int, *patterns: str) -> int:
        """The commonest size among like tensors, so that one misshapen tensor is named, not believed."""
        shapes = [array.shape for name, array in state.items() if re.fullmatch("|".join(patterns), name)]
        found = [shape[axis] for shape in shapes if len(shape) > axis]
        if not found:
            raise CaemError(
                f"{path} lacks a tensor {PREFIX}{patterns[0]} of the right shape. Give the authors' state dict, whole."
            )
        return max(found, key=found.count)

    def depth(stack: str) -> int:
        layers = [found[1] for name in state if (found := re.search(rf"\.{stack}\.layer\.(\d+)\.", name))]
        return max(sum(layers.count(layer) > 8 for layer in set(layers)), 1)

    hidden = size(0, "vlbert.word_mapping.bias", r".*LayerNorm\.weight")
    has_input = any("visual_1x1" in name for name in state)
    values = {
        "model.hidden": hidden,
        "model.layers": depth("encoder"),
        "model.unimodal_layers": depth("vis_encoder"),
        "model.feed_forward": size(0, "vlbert.encoder.layer.0.intermediate_text.dense.bias", ".*intermediate.*"),
        "model.head_hidden": size(0, "final_mlp_3.0.bias", r".*\.0\.bias"),
        "model.embedding": size(0, "project_vid.3.bias", r"proj.*\.3\..*"),
        "model.word_classes": size(0, "final_mlp.4.weight", "final_mlp.4.bias"),
        "model.position_period": size(1, f"vlbert.{_POSITIONS}", f"ano_vlbert.{_POSITIONS}"),
    }
    width = size(1, "vlbert.visual_1x1_object.weight", r".*visual_1x1.*") if has_input else hidden
    return values, Sizes(
        width,
        size(1, "vlbert.word_mapping.weight", "ano_vlbert.word_mapping.weight"),
        values["model.word_classes"],
    )


def _check_tensors(state: StateDict, expected: Mapping[str, tuple[int, ...]], path: files.Path) -> None:
    faults = [f"lacks {PREFIX}{name}" for name in expected if name not in state]
    faults += [f"has the extra tensor {name}" for name in state if name not in expected]
    for name in (name for name in expected if name in state):
        if state[name].shape != expected[name]:
            faults.append(f"has {PREFIX}{name} of shape {state[name].shape}, where {expected[name]} is needed")
        elif not np.isfinite(state[name]).all():
            faults.append(f"has values that are not finite in {PREFIX}{name}")
    if faults:
        raise CaemError(f"{path} {some_of(faults)}. Give a state dict of the authors' release, whole and unchanged.")


def import_torch(checkpoint: files.PathLike, settings: Settings, queries: Sequence[Query]) -> SavedModel:
    """Sizes come from the tensors, but the number of heads cannot, so that comes from `settings`.

    The words of `queries` get vectors, however rare.
    """
    if settings.model.backbone.name != "release":
        raise CaemError(
            "The authors' weights need their network. Add the variant, as in "
            f"{argument('config', 'charades_cd:release')}."
        )
    path = files.absolute(checkpoint)
    state = _read_state(path)
    values, sizes = _read_sizes(state, path)
    settings = settings.with_absolute_paths().changed(values | {"caf.enabled": True}).checked()
    leaves = traverse_util.flatten_dict(param_shapes(build_model(settings.model, sizes), sizes), sep="/")
    weights = {name: np.zeros(leaf.shape, np.float32) for name, leaf in leaves.items()}
    links = list(_links({name: leaf.shape for name, leaf in leaves.items()}))
    unlearnt = _unlearnt(settings.model, sizes)
    _check_tensors(
        state,
        {link.theirs: link.shape for link in links} | {name: a.shape for name, a in unlearnt.items()},
        path,
    )
    for link in links:
        weights[link.ours][link.place] = state[link.theirs].T if link.is_transposed else state[link.theirs]

    vocabulary, encoder = load_text(settings.text, queries)
    if vocabulary.width != sizes.word_width:
        raise CaemError(
            f"The word vectors have {vocabulary.width} numbers, but {path} needs {sizes.word_width}. "
            "Set data.word_vectors to GloVe 840B."
        )
    return SavedModel(
        settings,
        sizes,
        weights,
        vocabulary.words,
        vocabulary.vectors,
        features={"name": f"the features of {path.name}", "width": sizes.feature_width},
        origin={"imported_from": path.name},
        text_encoder=encoder,
        spare_weights={name: state[name] for name in unlearnt},
    )
