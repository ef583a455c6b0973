"""Choosing among a dataset's records, and among their features."""
