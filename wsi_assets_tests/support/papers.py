"""Papers in which only some figures are drawn, since each takes a while. Their text, tables and data are whole."""

import csv
import re
from unittest.mock import patch

from wsi_assets.reports.printing import print_figures


def export_paper(study, folder, experiment, *, drawing):
    """`drawing` matches the names of the figures to draw."""

    def some(figures, *paths, **settings):
        if re.fullmatch(drawing, paths[0].stem):
            print_figures(figures, *paths, **settings)

    with patch("wsi_assets.reports.paper.print_figures", some):
        study("export", "--paper", folder, "--experiment", experiment)


def read(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
