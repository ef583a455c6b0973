"""Images and their masks: pairing, splitting, checking and converting."""
