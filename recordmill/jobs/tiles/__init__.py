"""Whole slides: reading them at any scale, finding their tissue, and cutting them into tiles."""
