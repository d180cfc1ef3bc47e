"""Cascade attention: requests that begin with the same pages read them together, and the rest each on its own."""
