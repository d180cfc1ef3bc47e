"""The `sparse` preset: attention over the pages that their summaries select."""
