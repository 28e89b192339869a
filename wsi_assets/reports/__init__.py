"""HTML pages that work offline, made from `results.duckdb` and the pictures that it names."""
