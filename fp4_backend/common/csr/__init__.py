"""Block CSR: from the blocks that each query selected to the queries that selected each block."""
