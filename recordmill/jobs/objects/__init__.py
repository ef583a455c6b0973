"""The objects job."""
