import numpy as np
import pytest
from defusedxml import ElementTree

from wsi_assets.evaluation.metrics import Predictions
from wsi_assets.evaluation.plots import save_overview
from wsi_assets.reports.charts import Axis, Chart, as_plotly
from wsi_assets.reports.paper_figures import save_chart

CLASSES = [f"a rather long name of class {number}" for number in range(50)]
pytestmark = pytest.mark.filterwarnings("error:constrained_layout not applied")


def test_fifty_classes_do_not_collapse_the_overview(tmp_path):
    probabilities = np.random.default_rng(0).dirichlet(np.ones(50), 100)
    tested = Predictions(CLASSES, list(map(str, range(100))), CLASSES * 2, probabilities)
    save_overview([tested], [], tmp_path / "plot.png")
    assert (tmp_path / "plot.png").exists()


def test_fifty_classes_get_room_and_no_legend(tmp_path):
    points = [{"series": name, "x": at, "y": at} for at, name in enumerate(CLASSES)]
    scatter = as_plotly(Chart(title="", mark="points", x=Axis("x"), y=Axis("y"), rows=points, classes=CLASSES))
    assert not any(trace["showlegend"] for trace in scatter["data"])
    axis, cells = Axis("class", categories=CLASSES), [{"x": name, "y": name, "count": 1} for name in CLASSES]
    matrix = Chart(title="", mark="matrix", x=axis, y=axis, rows=cells)
    assert as_plotly(matrix)["layout"]["height"] > 50 * 16
    save_chart(matrix, tmp_path / "matrix")
    assert float(ElementTree.parse(tmp_path / "matrix.svg").getroot().get("width")[:-2]) > 500
