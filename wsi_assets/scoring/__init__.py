"""A deployed model: its folder, and saying how far to trust each of its predictions."""

from importlib.metadata import version

RELEASE = version("wsi-assets")
NOTICE = "For research only. Not a diagnosis."
