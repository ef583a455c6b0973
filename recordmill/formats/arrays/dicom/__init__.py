"""DICOM series, and the masks that were drawn on them."""
