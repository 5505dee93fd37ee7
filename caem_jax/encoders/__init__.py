"""Pretrained encoders of sentences and of frames, and the extractors that turn a video into their rows."""
