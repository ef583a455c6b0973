"""Listing the rows of containers as inputs, in columns and not as one object each."""
