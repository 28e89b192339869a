import pytest

from wsi_assets.errors import StudyError
from wsi_assets.study.loading import load_study
from wsi_assets.study.sweeps import expand

COHORT = '[cohorts.main]\nlabels = "labels.csv"\nfeatures = "bags"\n'


def load(folder, **experiments):
    tables = (f'[experiments.{name}]\ncohort = "main"\n{text}\n' for name, text in experiments.items())
    (folder / "study.toml").write_text(COHORT + "".join(tables))
    return load_study(folder)


def listing(table, **lengths):
    return "".join(f"{table}.{key} = {list(range(1, length + 1))}\n" for key, length in lengths.items())


def test_500_experiments_are_taken(tmp_path):
    assert len(load(tmp_path, s=listing("training", max_epochs=500)).experiments) == 500


def test_sweeps_and_single_experiments_add_up(tmp_path):
    with pytest.raises(StudyError, match=r"has 501 experiments, and the limit is 500.*experiments.b, which gives 300"):
        load(tmp_path, a=listing("training", max_epochs=200), b=listing("training", max_epochs=300), c="")


def test_billions_are_counted_and_not_expanded(tmp_path):
    with pytest.raises(StudyError, match="has 8,000,000,000 experiments"):
        load(tmp_path, s=listing("training", max_epochs=2000, patience=2000, learning_rate=2000))


def test_a_family_counts_only_for_its_own_models(tmp_path):
    with pytest.raises(StudyError, match="has 601 experiments"):
        load(tmp_path, s='model = ["clam_sb", "clam_mb", "mil"]\n' + listing("clam", a=300))


def test_billions_of_settings_that_no_model_uses_are_not_walked():
    lists = {key: list(range(2000)) for key in "abc"}
    assert list(dict(expand("s", {"model": ["mil"], "clam": lists}))) == ["s__mil"]


def test_the_target_varies_slowest():
    names = expand("s", {"target": ["y", "x"], "model": ["mil", "nagcn"]})
    assert list(dict(names)) == ["s__y__mil", "s__y__nagcn", "s__x__mil", "s__x__nagcn"]
