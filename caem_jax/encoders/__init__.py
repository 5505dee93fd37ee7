"""Pretrained encoders of sentences and of frames."""
