"""Attention over every cached token."""
