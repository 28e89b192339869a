"""A deployed model: its folder, and saying how far to trust each of its predictions."""

NOTICE = "For research only. Not a diagnosis."
