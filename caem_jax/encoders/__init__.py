"""Pretrained encoders of sentences and of frames."""

DEFAULT_ENCODER = "google/siglip2-base-patch16-224"
