"""The default splits, and what is said of them."""

import random
from collections import Counter

import pytest

from wsi_assets.errors import StudyError
from wsi_assets_tests.support.designs import planned, sides
from wsi_assets_tests.support.outcomes import SURVIVAL, write_rows

BY_PATIENT = 'splits = { scheme = "kfold", folds = 5 }\n'


def standing(plan):
    return plan.experiment("exp").held_out, plan.experiment("exp").marks


def shares_a_site(plan, site_of):
    return any(learnt & tested for learnt, tested in sides(plan, lambda one: site_of(int(one.slide_id.lstrip("as")))))


def is_everyone_tested_once(plan, patients=120):
    tested = Counter(patient for _, own in sides(plan) for patient in own)
    return len(sides(plan)) == 5 and len(tested) == tested.total() == patients


@pytest.mark.parametrize(
    ("columns", "cohort"),
    [
        ({"site": lambda at: at % 10}, ""),
        ({"Site": lambda at: f"{at % 10:0{1 + at // 10 % 2}}"}, ""),  # A spreadsheet has dropped some zeros.
        ({"Klinik": lambda at: at % 10, "site": lambda at: "lung"}, 'columns = { site = "klinik" }'),
        ({"case_id": lambda at: f"TCGA-0{at % 10}-{at:04}"}, ""),
        ({"case_id": lambda at: f"TCGA-0{at % 10}-{at:04}", "site": lambda at: "lung"}, 'id_prefix = "a"'),
        ({"case_id": lambda at: f"TCGA-0{at % 10}-{at:04}", "site": lambda at: f"lobe {at % 7}"}, ""),
        ({"Site_ID": lambda at: at % 10}, ""),
        ({"hospital": lambda at: at % 10, "site": lambda at: f"lobe {at % 7}"}, ""),
    ],
)
def test_sites_are_held_out_unasked(tmp_path, columns, cohort):
    plan = planned(tmp_path, columns, cohort=cohort)
    assert is_everyone_tested_once(plan)
    assert not shares_a_site(plan, lambda at: at % 10)
    assert standing(plan) == ("site", ())
    assert 'columns = { site = "" }' in dict(plan.experiment("exp").doubts)["sites_held_out"]


@pytest.mark.parametrize("seed", range(25))
def test_sites_of_any_sizes_are_held_out_or_the_result_says_why_not(tmp_path, seed):
    rng = random.Random(seed)
    sites = rng.choices(range(count := rng.randint(3, 14)), [rng.paretovariate(1.5) for _ in range(count)], k=120)
    plan = planned(tmp_path, {"site": sites.__getitem__})
    assert is_everyone_tested_once(plan)
    if shares_a_site(plan, sites.__getitem__):
        assert standing(plan) == ("patient", ("shared_sites",))
        assert min(len(set(sites[::2])), len(set(sites[1::2]))) < 5 or max(Counter(sites).values()) > 0.3 * 120
    else:
        assert standing(plan) == ("site", ())
        assert max(len(tested) for _, tested in sides(plan)) <= 0.4 * 120


@pytest.mark.parametrize(
    ("site_of", "why"),
    [(lambda at: at // 2 % 4, "it has 4"), (lambda at: at // 2 % 12 if at > 50 else 0, "over 40%")],
)
def test_too_few_or_too_large_sites_mark_the_result(tmp_path, site_of, why):
    plan = planned(tmp_path, {"site": site_of})
    assert (is_everyone_tested_once(plan), standing(plan)) == (True, ("patient", ("shared_sites",)))
    assert why in dict(plan.experiment("exp").doubts)["shared_sites"]


@pytest.mark.parametrize(("sites", "patients"), [(2, 120), (8, 120), (4, 10)])
def test_a_site_that_gives_the_label_away_stops_the_run_until_the_user_speaks(tmp_path, sites, patients):
    columns = {"site": lambda at: at % sites}
    with pytest.raises(StudyError, match=r"site alone predicts.*splits = "):
        planned(tmp_path, columns, patients=patients)
    assert standing(planned(tmp_path, columns, cohort='columns = { site = "" }', patients=patients)) == ("patient", ())
    assert standing(planned(tmp_path, columns, BY_PATIENT, patients=patients)) == ("patient", ("shortcut",))


def test_a_site_that_only_one_class_has_stops_the_run(tmp_path):
    with pytest.raises(StudyError, match="site alone predicts"):
        planned(tmp_path, {"site": lambda at: ("North", "")[at % 2]})


def test_two_sites_that_give_a_number_away_stop_the_run(tmp_path):
    columns = {"site": lambda at: at % 2, "y": lambda at: at % 2 * 100 + at / 2}
    with pytest.raises(StudyError, match="site alone predicts"):
        planned(tmp_path, columns, 'task = "regression"\ntarget = "y"')


def test_sites_are_not_said_to_be_held_out_where_barcodes_say_otherwise(tmp_path):
    columns = {"case_id": lambda at: f"TCGA-0{at // 2 % 10}-{at:04}", "site": lambda at: at % 7}
    assert standing(planned(tmp_path, columns, cohort='columns = { site = "site" }')) == ("patient", ("shared_sites",))
    by_lobe = planned(tmp_path, columns, BY_PATIENT.replace("5", '5, group_by = "site"'))
    assert (standing(by_lobe)[0], shares_a_site(by_lobe, lambda at: at % 7)) == ("patient", False)


@pytest.mark.parametrize("columns", [{}, {"site": lambda at: "ours"}])
def test_one_site_or_none_is_no_doubt(tmp_path, columns):
    plan = planned(tmp_path, columns)
    assert (is_everyone_tested_once(plan), standing(plan), plan.experiment("exp").doubts) == (True, ("patient", ()), ())


def test_written_splits_are_obeyed_and_marked_only_where_the_site_tells(tmp_path):
    mixed, pure = {"site": lambda at: at // 2 % 10}, {"case_id": lambda at: f"TCGA-0{at % 10}-{at:04}"}
    assert len(sides(planned(tmp_path, mixed, 'splits = { scheme = "monte_carlo" }'))) == 10
    assert standing(planned(tmp_path, mixed, BY_PATIENT)) == ("patient", ())
    assert standing(planned(tmp_path, pure, BY_PATIENT)) == ("patient", ("shortcut",))
    assert standing(planned(tmp_path, pure, BY_PATIENT.replace("5", '5, group_by = "site"'))) == ("site", ())


@pytest.mark.parametrize(
    ("tested", "validated", "expected"),
    [
        (lambda at: at % 10 < 2, lambda at: at < 20, ("site", ())),
        (lambda at: at >= 100, lambda at: at < 20, ("patient", ("shortcut",))),
        (lambda at: at % 10 < 2 and at >= 20, lambda at: at % 10 < 2, ("patient", ("shortcut",))),
    ],
    ids=["apart", "shared with training", "shared with validation"],
)
def test_a_split_file_is_obeyed_and_marked_where_it_shares_a_site_that_tells(tmp_path, tested, validated, expected):
    parts = {f"s{at}": "test" if tested(at) else "val" if validated(at) else "train" for at in range(120)}
    (tmp_path / "splits").mkdir()
    rows = [{"": slide} | {part: part == own for part in ("train", "val", "test")} for slide, own in parts.items()]
    write_rows(tmp_path / "splits/splits_0_bool.csv", rows)
    plan = planned(tmp_path, {"site": lambda at: at % 10}, 'splits = { folder = "splits" }')
    assert (plan.design("exp").parts, standing(plan)) == ([parts], expected)


def test_two_large_sites_are_never_tested_together(tmp_path):
    plan = planned(tmp_path, {"site": lambda at: at // 2 % 2 if at < 88 else 2 + at // 2 % 8})
    assert (standing(plan), max(len(tested) for _, tested in sides(plan)) <= 48) == (("site", ()), True)


def test_a_seed_alone_draws_the_default_again(tmp_path):
    first, second = (planned(tmp_path, {"site": lambda at: at % 30}, more) for more in ("", "splits = { seed = 2 }"))
    assert (sides(first) != sides(second), standing(second)) == (True, ("site", ()))


def test_a_patient_of_two_sites_joins_them_and_one_of_none_marks(tmp_path):
    columns = {"site": lambda at: at % 20, "case_id": lambda at: f"p{2 if at == 0 else at}"}
    assert not shares_a_site(planned(tmp_path, columns), lambda at: at % 20)
    plan = planned(tmp_path, {"site": lambda at: at % 20 if at > 3 else "NA"})
    assert standing(plan) == ("site", ("unknown_site",))


def test_survival_holds_sites_out(tmp_path):
    plan = planned(
        tmp_path, {"site": lambda at: at % 7, "days": lambda at: at + 1, "died": lambda at: at % 2}, SURVIVAL
    )
    assert (is_everyone_tested_once(plan), shares_a_site(plan, lambda at: at % 7)) == (True, False)


@pytest.mark.parametrize(("site", "held_out"), [("elsewhere", "site"), ("03", "patient"), ("", "patient")])
def test_an_external_cohort_is_of_new_sites_only_where_that_is_known(tmp_path, site, held_out):
    write_rows(tmp_path / "other.csv", [{"case_id": "q", "slide_id": "t", "label": "A", "site": site}])
    more = 'external = ["other"]\n[cohorts.other]\nlabels = "other.csv"\nfeatures = "bags"'
    design = planned(tmp_path, {"site": lambda at: at % 10}, more).design("exp")
    assert design.held_out(design.external[0]) == held_out


@pytest.mark.parametrize("targets", [["gene", "label"], ["label", "gene"]])
@pytest.mark.parametrize("untested_sites", [1, 4, 5, 7])
def test_sites_are_held_out_although_some_did_not_test_one_gene_of_a_panel(tmp_path, untested_sites, targets):
    columns = {
        "site": lambda at: at // 2 % 12,
        "gene": lambda at: "" if at // 2 % 12 < untested_sites else ("mutant", "wildtype")[at // 24 % 2],
    }
    plan = planned(tmp_path, columns, f"target = {targets}", name="exp__gene")
    assert [plan.experiment(name).held_out for name in ("exp__gene", "exp__label")] == ["site", "site"]
    gene, label = (plan.design(name).parts for name in ("exp__gene", "exp__label"))
    assert [set(parts.values()) for parts in gene] == [{"train", "val", "test"}] * 5
    assert all(own.items() <= whole.items() for own, whole in zip(gene, label, strict=True))


@pytest.mark.parametrize(
    "more",
    [
        "",
        'splits = { scheme = "kfold", folds = 5, group_by = "site" }',
        'splits = { scheme = "leave_one_out", group_by = "site" }',
        "splits = { scheme = 'monte_carlo', test_where = \"site = '11'\" }",
    ],
)
def test_a_target_that_some_fold_cannot_test_stops_the_panel_and_runs_alone(tmp_path, more):
    columns = {"site": lambda at: at % 12, "age": lambda at: at % 7, "level": lambda at: at % 11 if at % 12 < 3 else ""}
    with pytest.raises(StudyError, match=r"no test patient with a value in 'level'.*experiment of its own"):
        planned(tmp_path, columns, f'task = "regression"\ntarget = ["age", "level"]\n{more}', name="exp__age")
    alone = planned(tmp_path, columns, 'task = "regression"\ntarget = "level"')
    assert is_everyone_tested_once(alone, patients=30)
