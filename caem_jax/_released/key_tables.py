"""Tables that now follow from the keys' declarations."""

from caem_jax.config import schema

PATH_KEYS = tuple(schema.keys_with("same content"))
FREE_KEYS = set(schema.keys_with("any"))
