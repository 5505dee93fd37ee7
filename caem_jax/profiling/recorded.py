"""Small networks and encoders with made-up weights and inputs, and the outputs that they gave on a CPU."""

import dataclasses
import json
import pathlib
import tempfile
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

from caem_jax import devices, files, tensors
from caem_jax.backbones.build import Objective, Params, build_model, param_shapes
from caem_jax.batch import Batch, Sizes
from caem_jax.config.loading import read_settings
from caem_jax.config.settings import Settings
from caem_jax.data.batches import TrainBatches
from caem_jax.data.feeds import DeviceFeed, DeviceStore
from caem_jax.data.pooling import running_sums
from caem_jax.data.vocabulary import Vocabulary
from caem_jax.devices import matmul_precision
from caem_jax.encoders.loading import load_frame_encoder, load_text_encoder
from caem_jax.readers.annotations import Query
from caem_jax.training.data import make_batches

Shapes = dict[str, tuple[int, ...]]

WIDTH = 8
LENGTH = 12
SIDE = 8
PATCH = 4
VOCABULARY = 48
_TOWER = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 2}
_TEXT = _TOWER | {"vocab_size": VOCABULARY, "max_position_embeddings": LENGTH}


def _parts(dense: Sequence[str], norms: Sequence[str]) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (WIDTH, WIDTH) for name in dense}
    shapes |= {f"{name}.weight": (WIDTH,) for name in norms}
    return shapes | {f"{name}.bias": (WIDTH,) for name in (*dense, *norms)}


def _layers(prefixes: Sequence[str], dense: Sequence[str], norms: Sequence[str]) -> Shapes:
    layers = [f"{prefix}.{number}" for prefix in prefixes for number in range(2)]
    return _parts(*([f"{layer}.{name}" for layer in layers for name in names] for names in (dense, norms)))


def _two_towers(kind: str) -> tuple[Shapes, dict[str, Any]]:
    dense = [*(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")), "mlp.fc1", "mlp.fc2"]
    shapes = _layers(
        ["text_model.encoder.layers", "vision_model.encoder.layers"], dense, ["layer_norm1", "layer_norm2"]
    )
    shapes |= _parts([], ["text_model.final_layer_norm", "vision_model.post_layernorm"])
    shapes |= {
        "text_model.embeddings.token_embedding.weight": (VOCABULARY, WIDTH),
        "text_model.embeddings.position_embedding.weight": (LENGTH, WIDTH),
        "vision_model.embeddings.patch_embedding.weight": (WIDTH, 3, PATCH, PATCH),
        "vision_model.embeddings.position_embedding.weight": ((SIDE // PATCH) ** 2 + (kind == "clip"), WIDTH),
    }
    config: dict[str, Any] = {"text_config": _TEXT, "vision_config": _TOWER | {"image_size": SIDE, "patch_size": PATCH}}
    if kind == "clip":
        shapes |= _parts([], ["vision_model.pre_layrnorm"]) | {"vision_model.embeddings.class_embedding": (WIDTH,)}
        shapes |= {"text_projection.weight": (6, WIDTH), "visual_projection.weight": (6, WIDTH), "logit_scale": ()}
        return shapes, config | {"model_type": "clip", "projection_dim": 6, "text_config": _TEXT | {"eos_token_id": 3}}
    head = [f"vision_model.head.{name}" for name in ("attention.out_proj", "mlp.fc1", "mlp.fc2")]
    shapes |= _parts(["text_model.head", *head], ["vision_model.head.layernorm"])
    shapes |= {
        "vision_model.embeddings.patch_embedding.bias": (WIDTH,),
        "vision_model.head.probe": (1, 1, WIDTH),
        "vision_model.head.attention.in_proj_weight": (3 * WIDTH, WIDTH),
        "vision_model.head.attention.in_proj_bias": (3 * WIDTH,),
    }
    return shapes, config | {"model_type": "siglip"}


def _bert(kind: str) -> tuple[Shapes, dict[str, Any]]:
    shapes = _parts([], ["embeddings.LayerNorm"])
    shapes["embeddings.word_embeddings.weight"] = (VOCABULARY, WIDTH)
    positions = LENGTH + 2 * (kind == "roberta")
    shapes["embeddings.position_embeddings.weight"] = (positions, WIDTH)
    config: dict[str, Any] = {"model_type": kind, "vocab_size": VOCABULARY, "max_position_embeddings": positions}
    if kind == "distilbert":
        dense = [*(f"attention.{name}_lin" for name in ("q", "k", "v", "out")), "ffn.lin1", "ffn.lin2"]
        shapes |= _layers(["transformer.layer"], dense, ["sa_layer_norm", "output_layer_norm"])
        config |= {"dim": WIDTH, "hidden_dim": WIDTH, "n_heads": 2, "n_layers": 2}
    else:
        dense = [f"attention.self.{name}" for name in ("query", "key", "value")]
        dense += ["attention.output.dense", "intermediate.dense", "output.dense"]
        shapes |= _layers(["encoder.layer"], dense, ["attention.output.LayerNorm", "output.LayerNorm"])
        shapes["embeddings.token_type_embeddings.weight"] = (2, WIDTH)
        config |= _TOWER
    return {f"{kind}.{name}": shape for name, shape in shapes.items()}, config


def write_checkpoint(folder: files.Path, kind: str, seed: int = 0) -> None:
    """Writes the weights and the config, and no tokenizer. Each tensor follows from the seed and its own name."""
    shapes, config = _two_towers(kind) if kind in ("clip", "siglip", "siglip2") else _bert(kind)
    weights = {}
    for name, shape in shapes.items():
        random = np.random.RandomState([seed, zlib.crc32(name.encode())])
        weights[name] = np.array(random.standard_normal(shape) / 2, np.float32)
    tensors.save(folder / "model.safetensors", weights)
    files.write_json(folder / "config.json", config)


FORMAT_VERSION = 1
NETWORKS = ("matcher", "robust", "release", "tan2d", "vslnet", "curves", "aligned", "aligned,highlights", "detr")
ENCODERS = ("siglip", "clip", "bert")  # SigLIP 2 has SigLIP's networks.
_FILE = pathlib.Path(__file__).with_name("recorded.json")
_SIZES = Sizes(feature_width=32, word_width=16, word_classes=20)
_ROWS = (1, 7, 48, 2000)
_SMALLER = {"model.clips": 8, "model.layers": 1, "train.batch_size": 4, "tca.probability": 1, "tca.rule": "paper"}


def _settings(network: str, precision: str) -> Settings:
    variant = "" if network == "matcher" else network
    return read_settings(f"custom:small,{variant}", _SMALLER | {"model.precision": precision})


def _sizes(settings: Settings) -> Sizes:
    return dataclasses.replace(_SIZES, word_width=_SIZES.feature_width) if settings.model.is_aligned else _SIZES


def _batches(settings: Settings) -> TrainBatches:
    random = np.random.RandomState(0)  # Unlike a Generator's, its numbers are the same in every NumPy.
    sums = [running_sums(1 + random.randn(rows, _SIZES.feature_width), center=False) for rows in _ROWS]
    vocabulary = Vocabulary(
        list("abcdefgh"), random.randn(8, _sizes(settings).word_width).astype(np.float32), settings.text.max_words
    )
    examples = [("a b", (1, 4)), ("c d e f g", (0.3, 7)), ("h", (2.2, 3.1)), ("b e h a", (1.7, 9))]
    queries = [Query(n, str(n), sentence, 10.0, (window,)) for n, (sentence, window) in enumerate(examples)]
    sentences = vocabulary.sentences(query.sentence for query in queries)
    return make_batches(settings, _SIZES, queries, sentences, lambda video: sums[int(video)], len(sums))


def pooling_error(network: str) -> float:
    """The largest difference between tokens pooled on the first device and on the host."""
    batches = _batches(_settings(network, "default"))
    feed = DeviceFeed([batches], devices.Placement(len(_ROWS), devices=jax.local_devices()[:1]), np.array(_ROWS))
    built = jax.jit(DeviceStore.build)(feed.store, feed.send(0)[0])
    return float(np.abs(np.asarray(built.video.tokens) - batches.batch(0).video.tokens).max())


def outputs(network: str, precision: str = "highest") -> dict[str, Any]:
    """Some proposals without dropout, and the loss terms and the gradient's norm with it, on the first device."""
    settings = _settings(network, precision)
    random = np.random.RandomState(1)
    model = build_model(settings.model, _sizes(settings))

    def made_up(path: Any, leaf: Any) -> np.ndarray:
        return (0.1 * random.randn(*leaf.shape) + (path[-1].key == "scale")).astype(np.float32)

    @jax.jit
    def compute(params: Params, batch: Batch) -> dict[str, Any]:
        video = jax.tree.map(lambda views: views[0], batch.video)
        spans, scores = model.apply({"params": params}, video, batch.text, method="propose")
        gradients, terms = jax.grad(Objective(settings.model, model), has_aux=True)(params, batch, jax.random.key(0))
        return terms | {"spans": spans[:, :, ::9], "scores": scores[:, :, ::9], "gradient": optax.tree.norm(gradients)}  # type: ignore[call-overload,index]

    with matmul_precision(precision):
        params = jax.tree.map_with_path(made_up, param_shapes(model, _sizes(settings)))
        return jax.device_get(compute(params, _batches(settings).batch(0)))


def encoder_outputs(kind: str) -> dict[str, Any]:
    """The vectors of two sentences, and the float32 rows of two frames if the encoder sees any."""
    random = np.random.RandomState(2)
    ids = random.randint(VOCABULARY, size=(2, LENGTH))
    mask = np.arange(LENGTH)[None] < np.array([[5], [LENGTH]])
    frames = random.randint(256, size=(2, SIDE, SIDE, 3)).astype(np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(files.Path(folder), kind)
        found = {"sentences": load_text_encoder(folder).encode_ids(ids, mask)[1]}
        if kind != "bert":
            found["frames"] = load_frame_encoder(folder, dtype="float32").encode(frames)
    return found


def output_error(name: str, precision: str = "highest") -> float:
    """The largest difference from a network's or an encoder's recorded outputs, as a share of a value above 1."""
    recorded = files.read_versioned_json(files.Path(_FILE), FORMAT_VERSION)[name]
    found = encoder_outputs(name) if name in ENCODERS else outputs(name, precision)
    errors = (np.abs(np.ravel(found[part]) - old) / np.maximum(np.abs(old), 1) for part, old in recorded.items())
    return float(np.concatenate(list(errors)).max())


def record(name: str) -> None:
    """Records one network or encoder. Run it on a CPU, and only when that is new or meant to change."""
    found = encoder_outputs(name) if name in ENCODERS else outputs(name)
    content = files.read_versioned_json(files.Path(_FILE), FORMAT_VERSION)
    content[name] = {part: np.ravel(value).astype(float).round(6).tolist() for part, value in found.items()}
    lines = [f'"{key}": {json.dumps(value)}' for key, value in content.items()]
    files.write_text(_FILE, "{\n" + ",\n".join(lines) + "\n}\n")
