import numpy as np
import pytest
from defusedxml import ElementTree
from PIL import Image

from wsi_assets.reports.charts import metric_axis, series
from wsi_assets.reports.figures import confusion, roc
from wsi_assets.reports.printing import print_figures

CLASSES = [f"a rather long name of class {number}" for number in range(50)]
PREDICTIONS = [
    {"label": label, "predicted": CLASSES[own.argmax()], "probabilities": own}
    for label, own in zip(CLASSES * 2, np.random.default_rng(0).dirichlet(np.ones(50), 100), strict=True)
]
pytestmark = pytest.mark.filterwarnings("error:constrained_layout not applied")


def test_fifty_classes_do_not_collapse_the_overview(tmp_path):
    charts = [roc(PREDICTIONS, CLASSES, "", CLASSES, {}), confusion(PREDICTIONS, CLASSES, "")]
    print_figures([chart.figure for chart in charts], tmp_path / "plot.png", dpi=110)
    assert Image.open(tmp_path / "plot.png").width > 1000


def test_the_axis_of_an_accuracy_ends_at_0_and_1():
    assert metric_axis("accuracy", [{"x": 0.5, "low": 0.01, "high": 0.99}])["range"] == (0, 1)


def test_fifty_classes_get_room_and_no_legend(tmp_path):
    points = [{"series": name, "x": at, "y": at} for at, name in enumerate(CLASSES)]
    assert not any(trace["showlegend"] for trace in series(points, "markers", classes=CLASSES))
    matrix = confusion(PREDICTIONS, CLASSES, "").figure
    assert matrix["layout"]["height"] > 50 * 16
    print_figures([matrix], tmp_path / "matrix.svg")
    assert float(ElementTree.parse(tmp_path / "matrix.svg").getroot().get("width")[:-2]) > 500
