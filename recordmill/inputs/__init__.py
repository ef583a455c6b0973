"""Listing a job's inputs, knowing them by their content, and giving each its split."""
