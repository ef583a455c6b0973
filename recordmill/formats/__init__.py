"""Bytes to values. Nothing here knows a job or a run."""
