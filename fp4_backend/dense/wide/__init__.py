"""Attention straight from the pages for many query rows: drafts, and short chunks behind long prefixes."""
