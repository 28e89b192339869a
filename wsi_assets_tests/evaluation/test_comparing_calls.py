"""`model_comparisons`, where the headline metric reads the classes that are called."""

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from wsi_assets_tests.support.outcomes import ORDINAL, experiment, make_outcome_study

TWO_GRADES = ORDINAL + 'classes = { low = ["G8", "G9"], high = ["G10"] }\n'


@pytest.mark.slow
def test_kappa_is_compared_at_each_experiments_own_operating_point(tmp_path):
    plain = experiment("plain", TWO_GRADES, model="mean_pool", training="")
    aimed = experiment("aimed", TWO_GRADES, "operating_point = { sensitivity = 0.99 }", model="mean_pool", training="")
    study = make_outcome_study(tmp_path, plain + aimed, patients=80)
    study("run")
    calls = "SELECT label, predicted FROM patient_predictions WHERE part = 'test' AND experiment = ? AND fold = ?"

    def within_folds(name):
        folds = [list(zip(*study.sql(calls, name, fold), strict=True)) for fold in range(2)]
        pairs = [labels.count("low") * labels.count("high") for labels, _ in folds]
        return np.average([cohen_kappa_score(*fold) for fold in folds], weights=pairs)

    aimed, plain = within_folds("aimed"), within_folds("plain")
    assert aimed != pytest.approx(plain)
    found = study.value("SELECT difference FROM model_comparisons WHERE experiment = 'aimed'")
    assert found == pytest.approx(aimed - plain)
