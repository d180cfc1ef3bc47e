"""The warp-specialised prefill kernel for Hopper, in Gluon."""
