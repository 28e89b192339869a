"""New versions of a stage, `--redo`, and work that comes out the same."""

import shutil

from wsi_assets.engine.artifacts import Origin
from wsi_assets.pipeline.experiment.fold_checkpoint import FoldCheckpointStage
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets_tests.cli.test_faults import ALL_PROBABILITIES
from wsi_assets_tests.cli.test_inboxes import drop_bags

WHEN_MADE = """SELECT asset, subject, created_at FROM artifacts
    WHERE asset NOT IN ('tissue_mask', 'deployed_model') ORDER BY ALL"""


def test_a_new_version_that_gives_the_same_masks_encodes_and_trains_nothing(slide_study, monkeypatch):
    before = slide_study.sql(WHEN_MADE)
    (slide_study / "slides/003.tiff").rename(slide_study / "archived.tiff")
    monkeypatch.setattr(TissueMaskStage, "version", TissueMaskStage.version + 1)
    due = {line.split()[0] for line in slide_study("run", "--dry-run").out.splitlines() if " stale " in line}
    assert {"tissue_mask", "features/tiny", "fold_checkpoint", "metrics", "deployed_model"} <= due
    assert "Made 14 tissue_mask, 1 deployed_model.\n" in slide_study("run").err  # Its card gains the mark.
    assert "earlier_version" in slide_study.value("SELECT marks FROM headline_metrics WHERE part = 'test'")
    assert slide_study.sql(WHEN_MADE) == before
    assert slide_study.sql("SELECT subject FROM warnings WHERE kind = 'earlier_version'") == [("003",)]
    (slide_study / "archived.tiff").rename(slide_study / "slides/003.tiff")
    assert "Made 1 tissue_mask.\n" in slide_study("run").err


def test_redo_makes_only_what_is_named_when_it_comes_out_the_same(slide_study):
    before = slide_study.stored()
    assert "--redo" in slide_study("run", "--redo", "features", "main/003", "--dry-run").out
    slide_study("run", "--redo", "features", "003", "004")
    assert slide_study.stages_made_since(before) == ["features"] * 2
    assert slide_study.sql("SELECT subject FROM audit_log WHERE action = 'redo'") == [("features",)]
    assert "Did you mean 'fold_checkpoint'" in slide_study("run", "--redo", "fold_checkpoints", code=2).err
    assert "'099' has no features" in slide_study("run", "--redo", "features", "099", code=2).err


def test_an_artefact_that_comes_out_otherwise_makes_its_dependants_stale(bag_study):
    first = bag_study.sql(ALL_PROBABILITIES)
    zero, one = (task for task in Plan.of(bag_study.folder).tasks if isinstance(task.stage, FoldCheckpointStage))
    stored = one.output.metadata()
    with zero.artifact.drafting() as draft:  # As a GPU might, fold 0 gives other weights this time.
        shutil.copytree(one.artifact.folder, draft.folder, dirs_exist_ok=True, ignore=lambda *_: ["metadata.json"])
        origin = Origin(inputs=zero.inputs, upstream=None, reuse_key=None)
        draft.commit(stored.summary, origin, seconds=1, created_at=stored.created_at)
    assert bag_study("status").out.count("came out otherwise") == 4
    bag_study("run")
    assert bag_study.sql(ALL_PROBABILITIES) != first
    bag_study("run", "--redo", "fold_checkpoint", "exp/0")
    assert bag_study.sql(ALL_PROBABILITIES) == first


def test_an_outdated_score_is_kept_until_it_is_asked_for_again(bag_study, monkeypatch):
    drop_bags(bag_study.add_inbox(), [100, 101])
    bag_study("run")
    present = "SELECT scan_id, outdated FROM scores ORDER BY 1"
    keys = bag_study.sql("SELECT key FROM scores ORDER BY 1")
    monkeypatch.setattr(ScanScoreStage, "version", ScanScoreStage.version + 1)
    assert "outdated" in bag_study("status").out
    bag_study("run")
    assert bag_study.sql("SELECT key FROM scores WHERE outdated ORDER BY 1") == keys
    bag_study("run", "--redo", "scan_score", "incoming/n100")
    assert bag_study.sql(present) == [("n100", False), ("n101", True)]
    bag_study.append("rescore = true\n")
    bag_study("run")
    assert bag_study.sql(present) == [("n100", False), ("n101", False)]
    assert bag_study.value("SELECT count(*) FROM score_log") == 4
