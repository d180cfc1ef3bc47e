"""The public operations: they check their arguments and choose a kernel."""
