"""Device code that writes pages, and turns them into tensor-core operands."""
