"""Ranks and scores the moments of a split, from a model or from files of predictions."""
