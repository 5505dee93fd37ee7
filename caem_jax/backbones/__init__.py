"""The backbones, their contract and their losses, and the wrapper that gives any of them two branches."""
