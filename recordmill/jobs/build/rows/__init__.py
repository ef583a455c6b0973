"""The rows of containers to records: column by column as they are, or by a user's function."""
