"""The `native` preset: attention whose two products both run on FP4 operands."""
