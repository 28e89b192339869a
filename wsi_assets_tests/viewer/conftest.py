import pytest

from wsi_assets_tests.support.outcomes import ORDINAL, REGRESSION, SURVIVAL, experiment, make_outcome_study, write_rows

AT_A_POINT = 'target = "sex"\npositive = "m"\noperating_point = { sensitivity = 0.95 }\n'


@pytest.fixture(scope="session")
def finished_outcomes(made_once):
    """Features alone. Patient 0 has two slides. Patient 1's level is a slip, and the sheet has commas for decimals."""

    def make(folder):
        tasks = {"grade": ORDINAL, "level": REGRESSION, "life": SURVIVAL, "sex": AT_A_POINT}
        experiments = "".join(experiment(name, task, model="mean_pool") for name, task in tasks.items())
        study = make_outcome_study(folder, experiments, patients=40)
        for row in study.rows:
            row["level"] = "999,5" if row["case_id"] == "p1" else f"{row['level']:.3f}".replace(".", ",")
        write_rows(study / "labels.csv", study.rows)
        study("run")
        return study

    return made_once("reviewed_outcomes", make)
