"""Answers queries: proposes, fuses and ranks moments."""
