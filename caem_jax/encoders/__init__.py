"""Pretrained encoders of sentences, of frames and of speech."""

DEFAULT_ENCODER = "google/siglip2-base-patch16-224"
DEFAULT_SPEECH_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DEFAULT_TRANSCRIBER = "openai/whisper-base"
