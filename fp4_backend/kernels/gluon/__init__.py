"""Tuned kernels with explicit register layouts. They have no interpreter."""
