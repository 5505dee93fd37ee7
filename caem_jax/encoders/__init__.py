"""Pretrained encoders of sentences and of frames."""

DEFAULT_MODEL = "google/siglip-base-patch16-224"
