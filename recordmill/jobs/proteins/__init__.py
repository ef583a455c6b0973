"""Protein chains: structures, alignment, secondary structure, and contacts between elements."""
