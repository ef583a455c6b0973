"""What every job shares: planning, units of work, writing, the books and the commit."""
