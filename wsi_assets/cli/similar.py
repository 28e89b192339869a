"""`wsi-assets similar`."""

from pathlib import Path

from wsi_assets.cli.printing import print_answer
from wsi_assets.engine.queries import open_results
from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.results import results_folder
from wsi_assets.operations.similar import MAPS, entries, most_similar, named, scan_bags
from wsi_assets.reports.experiment import Results

_COLUMNS = ("slide_id", "similarity", "cohort", "inbox", "case_id", "label")


def print_similar(study: Path, name: str, top: int, *, csv: bool) -> None:
    folder = results_folder(study)
    with open_results(folder) as database:
        results = Results(database, folder)
        maps, slides = results.rows(MAPS), results.rows("SELECT cohort, slide_id, case_id, label FROM slides")
    known = list(entries(folder, maps, scan_bags(open_live_study(folder, only_looking=True))))
    in_sheet = {(row["cohort"], row["slide_id"]): row for row in slides}
    rows = [
        in_sheet.get((place.cohort, place.slide_id), {}) | place._asdict() | {"similarity": similarity}
        for place, similarity in most_similar(named(name, known), known, top)
    ]
    print_answer(_COLUMNS, [list(map(row.get, _COLUMNS)) for row in rows], csv=csv)
