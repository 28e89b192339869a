"""`select`, `operating_point`, `subgroups` and `leave_one_out`, on synthetic bags."""

import json

import numpy as np
import pytest
import torch
from lifelines.utils import concordance_index
from scipy.special import logit
from sklearn.metrics import roc_auc_score

import wsi_assets
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets_tests.support.outcomes import SURVIVAL, bag_of, experiment, make_outcome_study, write_rows

DETECTION = 'task = "detection"\ntarget = "died"\npositive = "1"\n'
SEEDS = "max_epochs = 2, hidden_width = 8, recipe = 'batched', learning_rate = [3e-2, 1e-4]"
BY_SITE = 'splits = { scheme = "leave_one_out", group_by = "site", val = 0.25 }\n'
BOTH = 'select = ["best", "ensemble"]\n'
AIMED = 'operating_point = { sensitivity = 0.9 }\nsubgroups = ["sex", "age"]\n'
STUDY = experiment("found", 'target = "died"\n', BY_SITE + BOTH + AIMED, training=SEEDS) + experiment(
    "lives", SURVIVAL, BOTH + 'splits = { scheme = "kfold", folds = 2, val = 0.2 }', training=SEEDS
)
FAST, SLOW = (f"found__learning_rate_{rate}" for rate in ("0_03", "0_0001"))


def with_sites(folder, text):
    study = make_outcome_study(folder, text)
    study.rows = [row | {"site": "ABC"[int(row["case_id"][1:]) % 3]} for row in study.rows]
    write_rows(study / "labels.csv", study.rows)
    return study


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    study = with_sites(tmp_path_factory.mktemp("choosing"), STUDY)
    study.printed = study("run").out
    return study


def probabilities(study, name, where):
    query = f"""SELECT fold, slide_id, label = '1', probability, predicted = '1' FROM predictions
        JOIN probabilities USING (experiment, fold, slide_id, part) WHERE experiment = ? AND class = '1' AND {where}"""
    assert (rows := study.sql(query + " ORDER BY ALL", name))
    return list(map(np.array, zip(*rows, strict=True)))


def test_each_site_is_tested_once_by_a_fold_that_saw_none_of_it(study):
    parts = """SELECT fold, part, list(DISTINCT value ORDER BY value) FROM splits JOIN slide_attributes USING (slide_id)
        WHERE experiment = ? AND name = 'site' GROUP BY ALL"""
    assert len(rows := study.sql(parts, FAST)) == 3 * 3
    for fold, part, sites in rows:
        assert sites == (["ABC"[fold]] if part == "test" else sorted(set("ABC") - {"ABC"[fold]}))


def test_the_best_is_each_folds_winner_on_validation(study):
    for fold in range(3):
        aucs = {
            one: roc_auc_score(*probabilities(study, one, f"fold = {fold} AND part = 'val'")[2:4])
            for one in (FAST, SLOW)
        }
        chosen = "SELECT member, validation FROM selections WHERE experiment = 'found__best' AND fold = ? AND chosen"
        winner = max(aucs, key=aucs.get)
        assert study.sql(chosen, fold) == [(winner, pytest.approx(aucs[winner]))]
        own, winners = (probabilities(study, one, f"fold = {fold}") for one in ("found__best", winner))
        assert all(map(np.array_equal, own, winners))


def test_test_labels_have_no_say_in_the_choice_or_the_threshold(study, tmp_path):
    other = study.copy_to(tmp_path / "study")
    (other / "splits").mkdir()
    by_part = dict(
        study.sql("SELECT part, list(slide_id) FROM splits WHERE experiment = ? AND fold = 0 GROUP BY 1", FAST)
    )
    flags = [{"": one} | {part: one in own for part, own in by_part.items()} for one in sum(by_part.values(), [])]  # noqa: RUF017
    write_rows(other / "splits/splits_0_bool.csv", flags)
    text = experiment(
        "found", 'target = "died"\n', 'splits = { folder = "splits" }\nselect = "best"\n' + AIMED, training=SEEDS
    )
    other.replace(STUDY, text)
    write_rows(other / "labels.csv", [row | {"died": row["died"] ^ (row["site"] == "A")} for row in study.rows])
    other("run")
    for columns, table in (("member, validation, chosen", "selections"), ("log_odds", "operating_points")):
        query = f"SELECT {columns} FROM {table} WHERE experiment = 'found__best' AND fold = 0 ORDER BY ALL"
        assert other.sql(query) == study.sql(query) != []
    auc = "SELECT auc FROM fold_metrics WHERE experiment = 'found__best' AND fold = 0 AND part = 'test'"
    assert other.value(auc) == pytest.approx(1 - study.value(auc))


def test_an_ensemble_is_the_mean_of_its_members(study):
    members = [probabilities(study, one, "true")[3] for one in (FAST, SLOW)]
    assert probabilities(study, "found__ensemble", "true")[3] == pytest.approx(np.mean(members, axis=0))
    risks = """SELECT avg(predicted), any_value(observed), any_value(event) FROM outcome_predictions
        WHERE experiment LIKE 'lives__learning%' AND fold = 1 AND part = 'test' GROUP BY case_id"""
    risk, time, event = map(np.array, zip(*study.sql(risks), strict=True))
    found = """SELECT value FROM metric_values
        WHERE (experiment, fold, part, metric) = ('lives__ensemble', 1, 'test', 'c_index')"""
    assert study.value(found) == pytest.approx(concordance_index(time, -risk, event))
    spread = """SELECT stddev_pop(predicted) FROM outcome_predictions
        WHERE (experiment, fold, part) = ('lives__ensemble', 1, 'train')"""
    assert study.value(spread) == pytest.approx(1)


def test_the_best_is_deployed_and_an_ensemble_is_refused(study, tmp_path):
    by_mean = """SELECT experiment FROM fold_metrics WHERE part = 'val' AND experiment LIKE 'found__lea%'
        GROUP BY 1 ORDER BY avg(auc) DESC"""
    winner = study.sql(by_mean)[0][0]
    for name in ("found__best", winner):
        study("export", tmp_path / name, "--experiment", name)
    own, winners = (json.loads((tmp_path / name / "model.json").read_text()) for name in ("found__best", winner))
    assert own["file_hashes"] == winners["file_hashes"]
    assert f"`{winner}`, the best of 2" in (tmp_path / "found__best/MODEL_CARD.md").read_text()
    assert "only reported" in study("deploy", "found__ensemble", code=2).err
    assert "only reported" in study("export", tmp_path / "no", "--experiment", "found__ensemble", code=2).err


def test_run_ranks_a_sweep_by_validation(study):
    ranked = """SELECT experiment FROM headline_metrics WHERE part = 'val' AND experiment LIKE 'found__lea%'
        ORDER BY mean DESC"""
    (first,), (second,) = study.sql(ranked)
    assert "validation" in study.printed
    assert study.printed.index("found__best") < study.printed.index(first) < study.printed.index(second)


def test_the_operating_point_decides_every_predicted_class_and_rate(study):
    thresholds = np.array(study.sql("SELECT threshold FROM operating_points WHERE experiment = ? ORDER BY fold", FAST))[
        :, 0
    ]
    folds, _, positive, probability, called = probabilities(study, FAST, "part = 'val'")
    assert all(called[positive & (folds == fold)].mean() >= 0.9 for fold in range(3))
    folds, _, positive, probability, called = probabilities(study, FAST, "part = 'test'")
    assert (called == (probability >= thresholds[folds])).all()
    assert (called != (probability > 0.5)).any()
    pooled = """SELECT metric, value FROM pooled_metrics WHERE experiment = ? AND part = 'test' AND level = 'slide'
        AND subgroup IS NULL AND low < value AND value < high AND metric IN ('specificity', 'ppv', 'accuracy')"""
    expected = {
        "specificity": 1 - called[~positive].mean(),
        "ppv": positive[called].mean(),
        "accuracy": (called == positive).mean(),
    }
    assert dict(study.sql(pooled, FAST)) == pytest.approx(expected)
    assert "validation positives" in study.value(
        "SELECT message FROM warnings WHERE subject = ? AND kind = 'few_for_operating_point'", FAST
    )


def test_the_operating_point_travels_with_the_model(study, tmp_path):
    study("export", tmp_path / "model", "--experiment", FAST)
    files = [tmp_path / f"{number}.pt" for number in range(21)]
    for file, severity in zip(files, np.linspace(-3, 3, 21), strict=True):
        torch.save(bag_of(severity), file)
    scores = wsi_assets.score(*files, model=tmp_path / "model")
    calibration = json.loads((tmp_path / "model/trust.json").read_text())["calibration"]
    threshold = study.value("SELECT avg(log_odds) FROM operating_points WHERE experiment = ?", FAST)
    tempered = logit(scores["p_1"].to_numpy()) - np.diff(calibration["offsets"])
    expected = tempered * calibration["temperature"] >= threshold
    assert (scores["predicted"] == "1").to_list() == expected.tolist() != (scores["p_1"] > 0.5).to_list()


def test_subgroups_add_up_and_small_ones_are_marked(study):
    groups = """SELECT subgroup, subgroup_value, patients, value, note FROM pooled_metrics
        WHERE (experiment, part, level, metric) = (?, 'test', 'slide', 'auc') AND subgroup IS NOT NULL ORDER BY ALL"""
    rows = study.sql(groups, FAST)
    assert {name: sum(row[2] for row in rows if row[0] == name) for name, *_ in rows} == dict.fromkeys(
        ["age", "sex", "site"], 120
    )
    assert sum(row[0] == "age" for row in rows) == 3
    _, ids, positive, probability, _ = probabilities(study, FAST, "part = 'test'")
    women = np.isin(ids, [row["slide_id"] for row in study.rows if row["sex"] == "f"])
    assert ("sex", "f", 60, pytest.approx(roc_auc_score(positive[women], probability[women])), None) in rows


def test_a_changed_subgroup_redoes_only_the_statistics(study, tmp_path):
    other = study.copy_to(tmp_path / "study")
    before = other.stored()
    write_rows(
        other / "labels.csv",
        [row | {"sex": "NA" if row["case_id"] in {"p1", "p2"} else row["sex"]} for row in study.rows],
    )
    other("run", FAST)
    assert set(other.stages_made_since(before)) - {"cohort_manifest", "report"} == {"statistics"}
    unknown = """SELECT DISTINCT patients FROM pooled_metrics
        WHERE experiment = ? AND subgroup_value = '(missing)' AND note LIKE 'A small%'"""
    assert other.value(unknown, FAST) == 2


def test_many_comparisons_are_counted_and_adjusted(study):
    rows = study.sql(
        "SELECT comparisons, p_value, p_holm FROM model_comparisons WHERE experiment LIKE 'found%' AND p_value > 0"
    )
    assert {count for count, *_ in rows} == {len(rows) // 2}
    count, least, adjusted = min(rows, key=lambda row: row[1])
    assert adjusted == pytest.approx(min(1, count * least))


def test_members_of_other_targets_and_label_fractions_are_chosen_among_apart(tmp_path):
    more = 'label_fraction = [0.5, 1.0]\nselect = "best"\ncovariates = "age"'
    plan = Plan.of(with_sites(tmp_path, experiment("e", DETECTION, more, training="seed = [1, 2]")).folder)
    scopes = map(plan.experiment, plan.study.experiments)
    members = {one.subject: [member.subject for member in one.members] for one in scopes if one.members}
    assert members == {
        f"e__{share}__best{end}": [f"e__{share}__seed_{seed}{end}" for seed in (1, 2)]
        for share in ("f50", "f100")
        for end in ("", "__image_only")
    }


@pytest.mark.parametrize(
    ("task", "more", "training", "message"),
    [
        (DETECTION, 'select = "best"', "", "nothing to choose from"),
        (DETECTION, 'select = "first"', SEEDS, '"best", "ensemble"'),
        (DETECTION, 'select = "best"\nsplits = { val = 0 }', SEEDS, "no validation patients"),
        (DETECTION, f"{AIMED}splits = {{ val = 0 }}", "", "no validation positives"),
        (DETECTION, "operating_point = { sensitivity = 95 }", "", "less than or equal to 1"),
        (DETECTION, "operating_point = { sensitivity = 0.9, specificity = 0.9 }", "", "either"),
        (DETECTION, "operating_point = { sensitivty = 0.9 }", "", "'sensitivity'"),
        ('target = "grade"\n', AIMED, "", "needs two classes"),
        (SURVIVAL, AIMED, "", "operating_point has no effect"),
        (DETECTION, 'subgroups = "sexx"', "", "'sex'"),
        (DETECTION, 'splits = { scheme = "leave_one_out" }', "", "group_by"),
        (DETECTION, 'splits = { scheme = "leave_one_out", group_by = "case_id" }', "", "there are 120"),
        (DETECTION, f'{BOTH}[inboxes.new]\nfolder = "."\nexperiment = "e__ensemble"', SEEDS, "only reported"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(tmp_path, task, more, training, message):
    study = with_sites(tmp_path, experiment("e", task, more, training=training))
    assert message in study("run", code=2).err
    assert not study.stored()


def test_the_best_carries_its_members_warnings(study):
    kinds = "SELECT DISTINCT kind FROM warnings WHERE subject = ? AND kind <> 'chosen_by_loss' ORDER BY ALL"
    assert study.sql(kinds, "found__best") == study.sql(kinds, FAST)
    assert ("few_for_operating_point",) in study.sql(kinds, "found__best")
