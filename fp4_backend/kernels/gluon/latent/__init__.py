"""The latent decode on Hopper."""
