"""Stages, keys, freshness, the store, records and workers. It knows no pathology and no Dagster."""
