"""What is worked out once a step and shared by every layer."""
