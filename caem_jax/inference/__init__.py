"""Answers queries about one video, with a trained model or zero-shot."""
