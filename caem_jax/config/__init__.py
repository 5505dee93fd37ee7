"""Config keys, variants, loading, and the parts that a config names."""
