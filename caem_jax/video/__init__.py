"""Video decoding and the SigLIP encoders."""
