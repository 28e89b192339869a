"""`study.toml`: its keys, and reading it with errors that say what to fix."""
