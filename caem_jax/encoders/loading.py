"""Chooses the tower that reads a checkpoint."""

from caem_jax.encoders.bert import BertText
from caem_jax.encoders.clip import ClipText, ClipVision
from caem_jax.encoders.pretrained import DEFAULT_ENCODER, Pretrained
from caem_jax.encoders.siglip import Siglip2Text, SiglipText, SiglipVision
from caem_jax.encoders.towers import TextTower, VisionTower
from caem_jax.errors import CaemError


def load_text_encoder(model: str, revision: str | None = None, dtype: str | None = "float32") -> TextTower:
    """The text tower of a CLIP, X-CLIP, SigLIP, SigLIP 2 or BERT-like model.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        revision: The hub commit or the folder's checksum, from an earlier `description`. A folder may have moved since.
        dtype: The type of matrix multiplications. None asks for the quicker bfloat16 where the hardware has it.

    Example:
        encoder = caem_jax.load_text_encoder("sentence-transformers/all-MiniLM-L6-v2")
        vectors = encoder.encode(["a car turns left"]).sentence
    """
    return text_tower(Pretrained(model, revision), dtype)


def load_frame_encoder(model: str, revision: str | None = None, dtype: str | None = None) -> VisionTower:
    """The vision tower of a CLIP, SigLIP or SigLIP 2 model. `dtype` is as in `VisionTower`."""
    return vision_tower(Pretrained(model, revision), dtype)


def text_tower(pretrained: Pretrained, dtype: str | None = "float32") -> TextTower:
    if pretrained.family == "siglip":
        # Only the tokenizer's file tells the two generations apart.
        return SiglipText(pretrained, dtype) if pretrained.has("spiece.model") else Siglip2Text(pretrained, dtype)
    return ClipText(pretrained, dtype) if pretrained.family == "clip" else BertText(pretrained, dtype)


def vision_tower(pretrained: Pretrained, dtype: str | None = None) -> VisionTower:
    kind = pretrained.config["model_type"]
    if kind not in ("clip", "siglip"):
        raise CaemError(
            f"{pretrained.description['model']} ({kind}) can encode text here, but not frames. "
            f"Give a CLIP, SigLIP or SigLIP 2 model of a fixed resolution, such as {DEFAULT_ENCODER}."
        )
    return ClipVision(pretrained, dtype) if kind == "clip" else SiglipVision(pretrained, dtype)
