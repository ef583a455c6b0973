"""Images with annotations, for the jobs that take them."""
