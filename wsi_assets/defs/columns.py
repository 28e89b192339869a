"""The columns that Dagster's UI lists for each asset: those of its SQL table, or the datasets of its HDF5 file."""

import re

import dagster as dg

from wsi_assets.engine.database import table_columns
from wsi_assets.engine.queries import schema_scripts
from wsi_assets.engine.stage import Stage


def column_metadata(stage: type[Stage[object]]) -> dict[str, object]:
    if not stage.tables:
        return {
            "dagster/column_schema": dg.TableSchema(
                [dg.TableColumn(name, *own) for name, own in stage.datasets.items()]
            )
        }
    table = stage.tables[0]
    declared = "\n".join(schema_scripts()).partition(f"CREATE TABLE {'score_log' if table == 'scores' else table} (")[2]
    comments = dict(re.findall(r"^ +(\w+) .*?-- (.*)", declared.partition("\n);")[0], re.MULTILINE))
    columns = [dg.TableColumn(name, kind, comments.get(name)) for name, kind in table_columns()[table].items()]
    return {"dagster/table_name": table, "dagster/column_schema": dg.TableSchema(columns)}
