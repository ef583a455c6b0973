"""Partition volumes to balanced, shuffled FFN training coordinates."""
