"""Studies that are only planned, from a sheet and no real file. An external cohort's slide is `t`."""

from wsi_assets.pipeline.plan.study import Plan
from wsi_assets_tests.support.outcomes import COHORT, write_rows


def planned(folder, columns, experiment="", *, cohort="", patients=120, name="exp"):
    """Each column is a function of a row's number. By default each row is a patient, and even rows are of class A."""
    usual = {"case_id": "p{}".format, "slide_id": "s{}".format, "label": lambda at: "AB"[at % 2]}
    rows = [{name: own(at) for name, own in (usual | columns).items()} for at in range(patients)]
    write_rows(folder / "labels.csv", rows)
    (folder / "bags").mkdir(exist_ok=True)
    for slide in (rows[0]["slide_id"], "t"):  # A folder with none of its cohort's files is refused.
        (folder / f"bags/{slide}.pt").write_text(slide)
    (folder / "study.toml").write_text(f'{COHORT}{cohort}\n[experiments.exp]\ncohort = "main"\n{experiment}')
    plan = Plan.of(folder)
    plan.experiment(name)
    return plan


def sides(plan, of=lambda example: example.case_id):
    """Return for each fold what it learns from, and what it tests."""
    return [
        ({of(one) for one in fold if one.part in {"train", "val"}}, {of(one) for one in fold if one.part == "test"})
        for fold in plan.experiment("exp").folds
    ]
