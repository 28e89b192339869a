"""Aggregators, which turn a bag of patch features into class probabilities, and their training."""
