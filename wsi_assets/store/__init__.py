"""What a study keeps on disk: artefacts and caches, which can be made again, and records, which cannot."""
