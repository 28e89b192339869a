"""A slide's features: the files that hold them, and what says how they were made."""
