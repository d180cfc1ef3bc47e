"""What the plugins for serving engines have in common."""
