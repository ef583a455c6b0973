"""Rows as columns of Arrow: their types, their digests, and making them from other values."""
