"""The repack job: any TFRecord files to others, record for record."""
