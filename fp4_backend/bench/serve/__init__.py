"""`bench serve`: whole engines, one after another."""
