"""What every job shares: planning, tasks of work, writing, the counts and the commit."""
