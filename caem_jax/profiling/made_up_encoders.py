"""Tiny pretrained encoders with seeded random weights, laid out as transformers saves them."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from caem_jax import files
from caem_jax.storage import tensors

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
