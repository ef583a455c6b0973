"""Running on Dask. This module and `settings` import neither Dask nor Beam."""
