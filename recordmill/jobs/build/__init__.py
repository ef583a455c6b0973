"""Anyone's files to records, by a function of their own."""
