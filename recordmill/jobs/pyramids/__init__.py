"""Image pyramids: reading images and stacks, their labels, and their smaller levels."""
