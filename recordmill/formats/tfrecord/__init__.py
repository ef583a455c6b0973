"""The TFRecord container: frames, their checksums, and seekable gzip."""
