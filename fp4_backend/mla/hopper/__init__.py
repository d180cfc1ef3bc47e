"""The latent decode kernel for Hopper, in Gluon."""
