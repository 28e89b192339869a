"""The stages that take one new file to its score."""
