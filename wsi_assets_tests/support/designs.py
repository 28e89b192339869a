"""Studies that are only planned, which needs a sheet and no file."""

from wsi_assets.plan.study import Plan
from wsi_assets_tests.support.outcomes import COHORT, write_rows


def planned(folder, columns, experiment="", *, cohort="", patients=120):
    """Each column is a function of a row's number. By default each row is a patient, and even rows are of class A."""
    columns = {"case_id": lambda at: f"p{at}", "slide_id": lambda at: f"s{at}", "label": lambda at: "AB"[at % 2]} | columns
    write_rows(folder / "labels.csv", [{name: own(at) for name, own in columns.items()} for at in range(patients)])
    (folder / "bags").mkdir(exist_ok=True)
    (folder / "study.toml").write_text(f'{COHORT}{cohort}\n[experiments.exp]\ncohort = "main"\n{experiment}')
    plan = Plan.of(folder)
    plan.experiment("exp")
    return plan


def sides(plan, of=lambda example: example.case_id):
    """Return for each fold what it learns from, and what it tests."""
    return [
        ({of(one) for one in fold if one.part in {"train", "val"}}, {of(one) for one in fold if one.part == "test"})
        for fold in plan.experiment("exp").folds
    ]
