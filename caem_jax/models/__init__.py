"""Layers, backbones and the two-branch wrapper."""
