"""Folders of tiny encoders with seeded random weights, laid out as transformers saves them."""

import json
import string
import zlib

import numpy as np
from safetensors.numpy import save_file

WIDTH, LENGTH, SIDE, PATCH, VOCABULARY = 8, 12, 8, 4, 48
KINDS = ("clip", "siglip", "siglip2", "bert", "distilbert", "roberta")
WORDS = ["the", "quick", "brown", "fox", "a", "lazy", "dog", "red", "green", "blue", "door", "opens"]
_TOWER = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 2}
_TEXT = _TOWER | {"vocab_size": VOCABULARY, "max_position_embeddings": LENGTH}


def _parts(dense, norms):
    shapes = {f"{name}.weight": (WIDTH, WIDTH) for name in dense} | {f"{name}.weight": (WIDTH,) for name in norms}
    return shapes | {f"{name}.bias": (WIDTH,) for name in (*dense, *norms)}


def _layers(prefixes, dense, norms):
    layers = [f"{prefix}.{number}" for prefix in prefixes for number in range(2)]
    return _parts(*([f"{layer}.{name}" for layer in layers for name in names] for names in (dense, norms)))


def _two_towers(kind):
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
    config = {"text_config": _TEXT, "vision_config": _TOWER | {"image_size": SIDE, "patch_size": PATCH}}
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


def _bert(kind):
    shapes = _parts([], ["embeddings.LayerNorm"])
    shapes["embeddings.word_embeddings.weight"] = (VOCABULARY, WIDTH)
    positions = LENGTH + 2 * (kind == "roberta")
    shapes["embeddings.position_embeddings.weight"] = (positions, WIDTH)
    config = {"model_type": kind, "vocab_size": VOCABULARY, "max_position_embeddings": positions}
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


def _write_tokenizer(folder, kind):
    if kind == "siglip":
        import sentencepiece

        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([" ".join(string.ascii_lowercase)]),
            model_prefix=folder / "spiece",
            model_type="char",
            minloglevel=2,
        )
        return
    vocabulary = {word: number for number, word in enumerate(["<unk>", "<pad>", "<s>", "</s>", *WORDS])}
    start, end = ({"SpecialToken": {"id": mark, "type_id": 0}} for mark in ("<s>", "</s>"))
    text = {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [text, end] if kind == "siglip2" else [start, text, end],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {
                mark: {"id": mark, "ids": [vocabulary[mark]], "tokens": [mark]} for mark in ("<s>", "</s>")
            },
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_encoder(folder, kind, seed=0):
    """Each tensor is drawn from the seed and its own name, so recorded outputs survive a change of order."""
    folder.mkdir(parents=True, exist_ok=True)
    shapes, config = _two_towers(kind) if kind in KINDS[:3] else _bert(kind)
    weights = {
        name: np.array(np.random.RandomState([seed, zlib.crc32(name.encode())]).standard_normal(shape) / 2, np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    if kind == "siglip2":
        (folder / "preprocessor_config.json").write_text(json.dumps({"resample": 2}))
    _write_tokenizer(folder, kind)
    return folder


def picture():
    """A made-up frame that is not square, so that resizing and cropping both matter."""
    from PIL import Image

    rows, columns, colours = np.mgrid[:271, :480, :3]
    return Image.fromarray(((rows * (colours + 1) + columns * 2 // (colours + 1)) % 256).astype(np.uint8))
