import duckdb
import pytest
import torch

from wsi_assets.engine.database import schema_scripts
from wsi_assets_tests.support.studies import draw_bag, write_slide

CASES = r"""case_pattern = '^(S\d+-\d+)'
labels = "cases.csv"
then = { B = "second" }
"""
SECOND = """
[experiments.second]
cohort = "main"
model = "mean_pool"
splits.folds = 1
training = { max_epochs = 2 }
"""
CLASSES = {"S24-1 A1": 0, "S24-1 A2": 0, "day 2/S24-2 A1": 0, "S24-2 B1": 1, "misnamed": 1, "stray": 0}


def drop(folder, name, label, seed):
    (path := folder / f"{name}.pt").parent.mkdir(exist_ok=True)
    torch.save(draw_bag(label, seed), path)


@pytest.fixture(scope="module")
def chained(finished_bag_study, tmp_path_factory):
    study = finished_bag_study.copy_to(tmp_path_factory.mktemp("chained") / "study")
    study.append(SECOND)
    inbox = study.add_inbox(more=CASES)
    for seed, (name, label) in enumerate(CLASSES.items(), start=100):
        drop(inbox, name, label, seed)
    (inbox / "S24-1 A3.pt").write_bytes(b"cut")
    (study / "cases.csv").write_text("scan_id,case_id\nmisnamed,S24-2\n")
    study.first_run = study("run", "incoming")  # That asks for the second experiment too.
    return study


def test_a_case_joins_its_scans_by_pattern_or_sheet_and_a_scan_without_one_is_named(chained):
    of_first = "SELECT case_id, scans, unusable, discordant, doubtful FROM case_scores WHERE experiment = 'exp'"
    doubtful = chained.value("SELECT bool_or(doubtful) FROM scores WHERE case_id = 'S24-2'")
    assert sorted(chained.sql(of_first)) == [("S24-1", 3, 1, False, True), ("S24-2", 3, 0, True, doubtful)]
    first, second = (chained.value("SELECT confidence FROM scores WHERE scan_id = ?", f"S24-1 A{n}") for n in (1, 2))
    assert chained.sql("SELECT predicted, confidence FROM case_scores WHERE case_id = 'S24-1'") == [
        ("A", pytest.approx((first + second) / 2))
    ]
    assert chained.sql("SELECT subject FROM warnings WHERE kind = 'scan_no_case'") == [("stray",)]


def test_a_chain_scores_one_class_and_leaves_one_row_for_each_scan(chained):
    assert chained.sql("SELECT count(*), list(DISTINCT experiment) FROM scores") == [(7, ["exp"])]
    assert chained.sql("SELECT scan_id, sent_as, experiment FROM chained_scores ORDER BY 1") == [
        ("S24-2 B1", "B", "second"),
        ("misnamed", "B", "second"),
    ]
    assert chained.sql("SELECT case_id, scans FROM case_scores WHERE experiment = 'second'") == [("S24-2", 2)]
    assert chained.value("SELECT count(*) FROM score_history WHERE experiment = 'second'") == 2
    assert "Nothing to do" in chained("status").out


def test_a_chain_follows_the_file_and_outlasts_renames(chained, tmp_path):
    study = chained.copy_to(tmp_path / "study")
    drop(study / "inbox/incoming", "misnamed", 0, 200)
    torch.save(draw_bag(1, 201)[:1], study / "inbox/incoming/stray.pt")  # One patch is too little tissue.
    study.replace(".second]", ".subtype]")
    study.replace('"second"', '"subtype"')
    study.replace("inboxes.incoming", "inboxes.biopsies")
    study("run", "biopsies")
    assert study.sql("SELECT inbox, scan_id, experiment FROM chained_scores ORDER BY 2") == [
        ("biopsies", "S24-2 B1", "subtype"),
        ("biopsies", "stray", "subtype"),
    ]
    assert study.value("SELECT count(*) FROM score_log WHERE chained") == 3
    assert "sent it here is doubtful" in study.value("SELECT warning FROM chained_scores WHERE scan_id = 'stray'")


def test_two_models_of_one_encoder_encode_a_scan_once(slide_study):
    slide_study.append(SECOND + 'encoder = "tiny"\n')
    write_slide(slide_study.add_inbox(more='then = { glands = "second", sheets = "second" }') / "a.tiff", seed=60)
    before = slide_study.stored()
    slide_study("run")
    made = slide_study.stages_made_since(before)
    assert [made.count(stage) for stage in ("features", "scan_score", "heatmap")] == [1, 2, 2]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("case_pattern = '(S'", "not a regular expression"),
        ("case_pattern = '(S)(1)'", "several groups"),
        ('then = { b = "second" }', "Did you mean 'B'"),
        ('then = { B = "secnd" }', "Did you mean 'second'"),
        ('then = { B = "exp" }', "has just scored them"),
    ],
)
def test_a_wrong_setting_is_refused(bag_study, setting, message):
    bag_study.append(SECOND)
    bag_study.add_inbox(more=setting)
    assert message in bag_study("status", code=2).err


def of_classes(predicted, finding=None, **probabilities):
    return {"predicted": predicted, "finding": finding, "probabilities": probabilities}


def of_tumour(probability, *, called):
    return of_classes("tumour" if called else "normal", "tumour", normal=1 - probability, tumour=probability)


def of_number(value):
    return {"predicted_value": value, "interval_low": value - 1, "interval_high": value + 1}


@pytest.mark.parametrize(
    ("scans", "columns", "expected"),
    [
        (
            [of_classes("A", A=0.6, B=0.4)] * 2 + [of_classes("B", A=0.0, B=1.0)],
            "predicted, confidence",
            ("B", 0.6, True),
        ),
        (
            [of_classes("1", **{"1": 0.6, "2": 0.4}), of_classes("3", **{"2": 0.45, "3": 0.55})],
            "predicted",
            ("1", True),
        ),
        (
            [of_tumour(0.01, called=False)] * 3 + [of_tumour(0.7, called=True)],
            "predicted, confidence",
            ("tumour", 0.7, True),
        ),
        ([of_tumour(0.1, called=False), of_tumour(0.3, called=False)], "predicted, confidence", ("normal", 0.7, False)),
        # Under an operating point, a scan is called positive below one half.
        ([of_tumour(0.1, called=False), of_tumour(0.3, called=True)], "predicted, confidence", ("tumour", 0.3, True)),
        ([of_number(3), of_number(4.5)], "predicted, predicted_value", (None, 3.75, False)),
        ([of_number(3), of_number(6)], "predicted_value", (4.5, True)),
        (
            [{"risk": 1, "risk_group": "high"}, {"risk": 2, "risk_group": "high"}],
            "risk, risk_group",
            (1.5, "high", False),
        ),
        (
            [{"risk": 1, "risk_group": "high"}, {"risk": -2, "risk_group": "low"}],
            "risk, risk_group",
            (-0.5, None, True),
        ),
    ],
)
def test_each_task_pools_a_case_in_its_own_way(empty_results, scans, columns, expected):
    empty_results.execute("DELETE FROM score_log; DELETE FROM score_log_probabilities")
    alike = dict.fromkeys(["inbox", "case_id", "experiment", "path", "fingerprint", "model_key"], "x")
    alike |= dict.fromkeys(["seen_in_training", "outdated", "chained"], False)
    alike |= {"status": "ok", "rank": 1, "model_version": 1, "scored_at": "2026-01-01"}
    for key, scan in enumerate(scans):
        row = alike | scan | {"key": key, "scan_id": key}
        for pair in row.pop("probabilities", {}).items():
            empty_results.execute("INSERT INTO score_log_probabilities VALUES (?, ?, ?)", [key, *pair])
        places = ", ".join("?" * len(row))
        empty_results.execute(f"INSERT INTO score_log ({', '.join(row)}) VALUES ({places})", list(row.values()))
    assert empty_results.sql(f"SELECT {columns}, discordant FROM case_scores").fetchall() == [pytest.approx(expected)]


@pytest.fixture(scope="module")
def empty_results():
    with duckdb.connect() as database:
        database.execute("\n".join(schema_scripts()))
        yield database
