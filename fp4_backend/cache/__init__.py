"""The FP4 cache: its format, its tensors, and writing and reading its pages."""
