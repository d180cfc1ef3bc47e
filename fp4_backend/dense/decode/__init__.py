"""Requests with up to 8 queries, read straight from the pages. The kernel is Gluon."""
