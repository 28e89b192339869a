"""What a command does to a study: open, publish, export, clean and examine it."""
