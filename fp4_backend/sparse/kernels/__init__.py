"""Device code that summarises pages, selects them, and attends to those selected."""
