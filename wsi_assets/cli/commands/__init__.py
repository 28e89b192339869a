"""Each command's arguments and help. A command imports what it needs when called, so that `--help` starts at once."""
