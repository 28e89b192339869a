"""Whole-slide images to cross-validated models and scores, as Dagster assets."""
