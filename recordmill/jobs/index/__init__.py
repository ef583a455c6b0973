"""TFRecord files to their indexes."""
