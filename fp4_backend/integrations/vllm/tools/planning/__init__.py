"""`fp4-backend plan`: vLLM's own start-up, as far as the size of the cache, with no weights and no GPU."""
