"""A segmentation to an FFN partition volume."""
