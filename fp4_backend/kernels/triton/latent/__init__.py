"""The portable kernels of the latent cache."""
