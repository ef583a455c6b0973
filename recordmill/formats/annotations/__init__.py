"""The objects that labelling tools have drawn on images."""
