"""A dataset as it is stored: its versions, its shards, and the names that trainers know."""
