"""Device code and its launchers. Importing any module below this one imports Triton."""
