"""Readers of the files that people have: annotations, predictions, features and word vectors."""
