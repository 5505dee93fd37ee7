"""Benchmarks, their checked splits, and prepared data."""
