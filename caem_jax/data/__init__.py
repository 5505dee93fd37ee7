"""Readers, prepared data, TCA and batches."""
