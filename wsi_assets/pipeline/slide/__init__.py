"""The stages that take slides to features."""
