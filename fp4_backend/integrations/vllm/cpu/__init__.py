"""The CPU mode: a vLLM platform, and PyTorch stand-ins for what needs a GPU."""
