"""Long chunks, whose prefixes are unpacked into a workspace first."""
