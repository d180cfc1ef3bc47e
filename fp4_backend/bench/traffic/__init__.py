"""`bench traffic`: real servers under vLLM's load generator."""
