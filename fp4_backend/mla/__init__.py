"""Multi-head latent attention: its cache, its decode and its down-projection."""
