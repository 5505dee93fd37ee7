"""Folders of tiny encoders with seeded random weights, laid out as transformers saves them."""

import json
import string

import numpy as np
from safetensors.numpy import load_file, save_file

from caem_jax.encoders.loading import load_text_encoder
from caem_jax.encoders.queries import GENERIC_SENTENCES
from caem_jax.profiling.recorded import write_checkpoint

KINDS = ("clip", "siglip", "siglip2", "bert", "distilbert", "roberta")
WORDS = ["the", "quick", "brown", "fox", "a", "lazy", "dog", "red", "green", "blue", "door", "opens"]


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
    write_checkpoint(folder, kind, seed)
    if kind == "siglip2":
        (folder / "preprocessor_config.json").write_text(json.dumps({"resample": 2}))
    _write_tokenizer(folder, kind)
    return folder


def write_clip_with_colours_apart(folder, wording="{}"):
    """Random weights make all sentences nearly alike, so the last projection is solved to part the three colours."""
    path = write_encoder(folder, "clip") / "model.safetensors"
    texts = ["red", "green", "blue", GENERIC_SENTENCES[0], "unknown", "red blue"]
    sentences = load_text_encoder(str(folder)).sentence_vectors([*map(wording.format, texts)])
    wanted = np.eye(*sentences.shape)
    wanted[-1] = wanted[0] + 2 * wanted[2]
    apart = np.linalg.lstsq(sentences, wanted)[0].T
    weights = load_file(path)
    weights["text_projection.weight"] = (apart @ weights["text_projection.weight"]).astype(np.float32)
    save_file(weights, path)
    return folder


def picture():
    """A made-up frame that is not square, so that resizing and cropping both matter."""
    from PIL import Image

    rows, columns, colours = np.mgrid[:271, :480, :3]
    return Image.fromarray(((rows * (colours + 1) + columns * 2 // (colours + 1)) % 256).astype(np.uint8))
