"""Keeping an engine's smoothing scales in step with its weights."""
