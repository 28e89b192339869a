"""Slides and bags in object storage: listed, fingerprinted, and staged on a local disk while they are read."""
