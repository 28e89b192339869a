"""What a study keeps on disk: artefacts named by content key, small ledgers, and `results.duckdb`."""
