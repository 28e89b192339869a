import shutil

import pytest

from wsi_assets_tests.cli.test_faults import ALL_PROBABILITIES
from wsi_assets_tests.support.studies import write_slide

SLIDE_STAGES = {"tissue_mask", "patch_bag", "features"}


def rerun(study):
    before = study.stored()
    study("run")
    return study.stages_made_since(before)


def test_a_copied_study_has_nothing_to_do(slide_study):
    assert rerun(slide_study) == []
    assert "Nothing to do" in slide_study("status").out
    assert slide_study.value("SELECT path FROM slides WHERE slide_id = '007'") == str(slide_study / "slides/007.tiff")


def test_a_replaced_slide_redoes_only_itself_and_the_experiment(slide_study):
    write_slide(slide_study / "slides/003.tiff", "sheets", seed=99)
    assert "changed: slide file" in slide_study("run", "--dry-run").out
    made = rerun(slide_study)
    assert [stage for stage in made if stage in SLIDE_STAGES] == sorted(SLIDE_STAGES)
    assert "metrics" in made


def test_a_corrected_label_retrains_and_changing_it_back_costs_nothing(slide_study):
    first = slide_study.sql(ALL_PROBABILITIES)
    slide_study.replace("p2,002,glands", "p2,002,sheets", "labels.csv")
    assert "changed: labels or splits" in slide_study("status").out
    made = rerun(slide_study)
    assert "fold_checkpoint" in made
    assert not SLIDE_STAGES.intersection(made)
    assert slide_study.sql(ALL_PROBABILITIES) != first
    slide_study.replace("p2,002,sheets", "p2,002,glands", "labels.csv")
    assert rerun(slide_study) == []
    assert slide_study.sql(ALL_PROBABILITIES) == first


@pytest.mark.history
def test_a_slide_in_two_cohorts_is_encoded_once(slide_study):
    (slide_study / "copies").mkdir()
    shutil.copy(slide_study / "slides/001.tiff", slide_study / "copies/a|b <x>.tiff")
    (slide_study / "other.csv").write_text("case_id,slide_id\nq,a|b <x>\n")
    slide_study.append('[cohorts.other]\nlabels="other.csv"\nslides="copies"\npreset="bwh_biopsy"\nencoders=["tiny"]')
    assert rerun(slide_study) == ["cohort_manifest", "slide_map"]
    assert slide_study.value("SELECT count(*) FROM artifacts WHERE subject = 'a|b <x>'") == 3


def test_a_share_that_disappears_erases_nothing(slide_study):
    first = slide_study.sql(ALL_PROBABILITIES)
    shutil.rmtree(slide_study / "slides")
    assert rerun(slide_study) == []
    assert slide_study.sql(ALL_PROBABILITIES) == first
    assert slide_study.sql("SELECT status, reachable FROM slides WHERE slide_id = '007'") == [("ok", False)]


def test_a_truncated_artefact_is_made_again(bag_study):
    first = bag_study.sql(ALL_PROBABILITIES)
    (bag_study / bag_study.value("SELECT path FROM artifacts WHERE subject = 'exp/1'")).write_bytes(b"cut")
    assert "gone or damaged" in bag_study("status").out
    assert rerun(bag_study) == ["fold_checkpoint"]
    assert bag_study.sql(ALL_PROBABILITIES) == first


def test_a_deleted_experiment_leaves_the_tables(bag_study):
    (bag_study / "study.toml").write_text((bag_study / "study.toml").read_text().partition("[experiments")[0])
    assert rerun(bag_study) == []
    assert bag_study.value("SELECT count(*) FROM predictions") == 0
