"""Bring a study of format 1 to format 2, with nothing encoded or trained again."""
