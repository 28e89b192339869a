"""From patch pixels to feature vectors."""
