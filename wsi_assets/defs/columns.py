"""The columns that Dagster's UI lists for each asset: those of its SQL table, or the datasets of its HDF5 file."""

import re
from functools import cache

import dagster as dg
import duckdb

from wsi_assets.store.database import schema_scripts

_TABLES = {
    "tissue_mask": "slides",
    "cohort_manifest": "slides",
    "hidisc_encoder": "hidisc_curves",
    "experiment_inputs": "splits",
    "knn_metrics": "knn_metrics",
    "nagcn_codebook": "word_examples",
    "fold_checkpoint": "training_curves",
    "metrics": "fold_metrics",
    "annotation_metrics": "annotation_metrics",
    "report": "methods",
    "deployed_model": "model_versions",
    "scan_score": "scores",
}
_COORDS = dg.TableColumn("coords", "int64 [patches, 2]", "Top-left corners in level-0 pixels, x then y.")
_FEATURES = dg.TableColumn("features", "float32 [patches, width]", "One row per patch, in the order of coords.")


def column_metadata(asset: str) -> dict[str, object]:
    if table := _TABLES.get(asset):
        return {"dagster/table_name": table, "dagster/column_schema": _sql_schemas()[table]}
    return {"dagster/column_schema": dg.TableSchema([_COORDS] if asset == "patch_bag" else [_COORDS, _FEATURES])}


@cache
def _sql_schemas() -> dict[str, dg.TableSchema]:
    script, schemas = "\n".join(schema_scripts()), {}
    with duckdb.connect() as database:
        database.execute(script)
        for table in _TABLES.values():
            declared = script.partition(f"CREATE TABLE {'score_log' if table == 'scores' else table} (")[2]
            comments = dict(re.findall(r"^ +(\w+) .*?-- (.*)", declared.partition("\n);")[0], re.MULTILINE))
            columns = database.sql(f"DESCRIBE {table}").fetchall()
            schemas[table] = dg.TableSchema(
                [dg.TableColumn(name, kind, comments.get(name)) for name, kind, *_ in columns]
            )
    return schemas
