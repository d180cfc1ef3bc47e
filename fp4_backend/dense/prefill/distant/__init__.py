"""Prefill on the 8-bit tensor cores: INT8 scores and FP8 values, for keys that are distant from a task's queries."""
