"""Images and volumes, with or without masks, cut into records of one size."""
