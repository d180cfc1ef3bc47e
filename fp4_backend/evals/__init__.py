"""`fp4-backend eval`: tasks that read the cache, their statistics, and the report."""
