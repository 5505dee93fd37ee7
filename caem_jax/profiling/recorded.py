"""Small networks with made-up weights and inputs, and the outputs that they gave on a CPU."""

import dataclasses
import json
import pathlib
import tempfile
from typing import Any

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from caem_jax import devices, files
from caem_jax.batch import Batch
from caem_jax.config import loading
from caem_jax.data.sums import running_sums
from caem_jax.data.vocabulary import Sentences, Vocabulary
from caem_jax.encoders.loading import load_frame_encoder, load_text_encoder
from caem_jax.evaluation.zero_shot import is_aligned
from caem_jax.inputs.assembly import batch_settings, video_store
from caem_jax.inputs.feeds import DeviceFeed
from caem_jax.inputs.pipeline import TrainBatches
from caem_jax.inputs.resident import DeviceStore
from caem_jax.models.build import Params, build_model, param_shapes
from caem_jax.models.counterfactual import total_loss
from caem_jax.precision import products_at
from caem_jax.profiling import made_up_encoders
from caem_jax.readers.annotations import Query
from caem_jax.storage.model_folder import Sizes

FORMAT_VERSION = 1
NETWORKS = ("matcher", "robust", "release", "tan2d", "vslnet", "curves", "aligned")
ENCODERS = ("siglip", "clip", "bert")  # SigLIP 2 has SigLIP's networks.
_FILE = pathlib.Path(__file__).with_name("recorded.json")
_SIZES = Sizes(feature_width=32, word_width=16, word_classes=20)
_ROWS = (1, 7, 48, 2000)
_SMALLER = {"model.clips": 8, "model.layers": 1, "train.batch_size": 4, "tca.probability": 1, "tca.rule": "paper"}


def _config(network: str, precision: str) -> ConfigDict:
    variant = "" if network == "matcher" else network
    return loading.load_config(f"custom:small,{variant}", _SMALLER | {"model.precision": precision})


def _sizes(config: ConfigDict) -> Sizes:
    return dataclasses.replace(_SIZES, word_width=_SIZES.feature_width) if is_aligned(config) else _SIZES


def _batches(config: ConfigDict) -> TrainBatches:
    random = np.random.RandomState(0)  # Unlike a Generator's, its numbers are the same in every NumPy.
    sums = [running_sums(1 + random.randn(rows, _SIZES.feature_width), center=False) for rows in _ROWS]
    vocabulary = Vocabulary(list("abcdefgh"), random.randn(8, _sizes(config).word_width).astype(np.float32))
    examples = [("a b", (1, 4)), ("c d e f g", (0.3, 7)), ("h", (2.2, 3.1)), ("b e h a", (1.7, 9))]
    queries = [Query(n, str(n), sentence, 10.0, (window,)) for n, (sentence, window) in enumerate(examples)]
    store = video_store(config, _SIZES, lambda video: sums[int(video)], len(sums))
    sentences = Sentences((query.sentence for query in queries), vocabulary, config.data.max_words)
    return TrainBatches(queries, sentences, store, batch_settings(config, _SIZES))


def pooling_error(network: str) -> float:
    """The largest difference between tokens pooled on the first device and on the host."""
    batches = _batches(_config(network, "default"))
    feed = DeviceFeed([batches], devices.Placement(len(_ROWS), devices=jax.local_devices()[:1]), np.array(_ROWS))
    built = jax.jit(DeviceStore.build)(feed.store, feed.send(0)[0])
    return float(np.abs(np.asarray(built.video.tokens) - batches.batch(0).video.tokens).max())


def outputs(network: str, precision: str = "highest") -> dict[str, Any]:
    """Some proposals without dropout, and the loss terms and the gradient's norm with it, on the first device."""
    config, random = _config(network, precision), np.random.RandomState(1)
    model = build_model(config, _sizes(config))

    def made_up(path: Any, leaf: Any) -> np.ndarray:
        return (0.1 * random.randn(*leaf.shape) + (path[-1].key == "scale")).astype(np.float32)

    def loss(params: Params, batch: Batch) -> Any:
        terms = model.apply({"params": params}, batch, rngs={"dropout": jax.random.key(0)}, method="loss_terms")
        return total_loss(terms, config.loss.to_dict())  # type: ignore[arg-type]

    @jax.jit
    def compute(params: Params, batch: Batch) -> dict[str, Any]:
        video = jax.tree.map(lambda views: views[0], batch.video)
        spans, scores = model.apply({"params": params}, video, batch.text, method="propose")
        gradients, terms = jax.grad(loss, has_aux=True)(params, batch)
        return terms | {"spans": spans[:, :, ::9], "scores": scores[:, :, ::9], "gradient": optax.tree.norm(gradients)}  # type: ignore[call-overload,index]

    with products_at(precision):
        params = jax.tree.map_with_path(made_up, param_shapes(model, _sizes(config)))
        return jax.device_get(compute(params, _batches(config).batch(0)))


def encoder_outputs(kind: str) -> dict[str, Any]:
    """The vectors of two sentences, and the float32 rows of two frames if the encoder sees any."""
    random = np.random.RandomState(2)
    ids = random.randint(made_up_encoders.VOCABULARY, size=(2, made_up_encoders.LENGTH))
    mask = np.arange(made_up_encoders.LENGTH)[None] < np.array([[5], [made_up_encoders.LENGTH]])
    frames = random.randint(256, size=(2, made_up_encoders.SIDE, made_up_encoders.SIDE, 3)).astype(np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        made_up_encoders.write_checkpoint(files.Path(folder), kind)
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
