"""Everything that a command can do, as functions. `caem_jax` exports them."""
