"""Select a sheet's rows with a SQL condition, through DuckDB."""

import json
import re

import duckdb

from wsi_assets.cohorts.sheet import Sheet
from wsi_assets.errors import StudyError

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")


def slides_where(sheet: Sheet, condition: str) -> set[str]:
    """Return the ids of the slides that meet `condition`.

    A column of plain numbers compares as numbers. Ids, and codes such as `05`, stay text.
    """
    cells = {column: [row.get(column) for row in sheet.rows] for column in sheet.columns}
    selections = []
    for position, (column, values) in enumerate(cells.items(), start=1):
        present = [value for value in values if value is not None]
        numeric = present and not column.endswith("_id") and all(map(_NUMBER.fullmatch, present))
        name = column.replace('"', '""')
        kind = "DOUBLE" if numeric else "VARCHAR"
        selections.append(f"""unnest(from_json(${position}, '["{kind}"]')) AS "{name}" """)
    with duckdb.connect(config={"enable_external_access": False}) as database:
        table = database.sql(f"SELECT {', '.join(selections)}", params=list(map(json.dumps, cells.values())))
        try:
            return {slide_id for (slide_id,) in table.filter(condition).select("slide_id").fetchall()}
        except duckdb.Error as error:
            raise StudyError(
                f'The condition "{condition}" fails: {str(error).splitlines()[0]} '
                f"Text goes in single quotes, and the columns are {', '.join(sheet.columns)}."
            ) from None
