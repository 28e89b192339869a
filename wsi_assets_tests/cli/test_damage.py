"""Whatever file of a finished study is damaged, the next run mends it or names it."""

import random
import shutil

from wsi_assets_tests.cli.test_faults import ALL_PROBABILITIES
from wsi_assets_tests.cli.test_inboxes import drop_bags
from wsi_assets_tests.support.studies import write_slide

RECORDED = (
    "SELECT key, scan_id, predicted, confidence, scored_at, model_key, heatmap, first_confidence FROM score_log",
    "FROM model_versions",
    "SELECT * FROM audit_log",
    ALL_PROBABILITIES,
)


def kinds_of_file(study):
    """Return a file of each folder and suffix. Those of one round lie in different artefacts or copies."""
    kinds = {}
    for path in sorted(path for path in study.folder.rglob("*") if path.is_file() and path.stat().st_size):
        parts = path.relative_to(study.folder).parts
        if parts[0] in {"store", "results.duckdb"}:
            is_named = path.suffix in {".json", ".jsonl"} and parts[1] not in {"reuse", "failures"}
            kinds.setdefault((parts[:2], len(parts) > 3), {}).setdefault(path.name if is_named else path.suffix, path)
    return [list(own.values()) for own in kinds.values()]


def damage(path, rng):
    content, how = path.read_bytes(), rng.choice(["empty", "cut", "flip", "delete"])
    middle = len(content) // 2
    if how == "delete":
        path.unlink()
    else:
        flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        path.write_bytes({"empty": b"", "cut": content[:middle], "flip": flipped}[how])


def test_each_kind_of_file_is_mended_and_no_score_or_deployment_changes(slide_study):
    write_slide(slide_study.add_inbox(more='rescan_of = "main"') / "002.tiff", seed=60)
    slide_study("run")
    recorded, rng = [slide_study.sql(query) for query in RECORDED], random.Random(0)
    kinds = kinds_of_file(slide_study)
    assert sum(map(len, kinds)) > 40
    records = [own for own in kinds if own[0].parent.name == "records"]
    mirrors = [own for own in kinds if own[0].parent.name == "mirror"]
    for own in records:  # Never both copies of one record at once.
        own.append(own.pop(0))
    assert len(records) == len(mirrors) == 1
    for turn in range(max(map(len, kinds))):
        damaged = [own[turn] for own in kinds if turn < len(own) and own[turn].exists()]
        for path in damaged:
            damage(path, rng)
        slide_study("run")
        assert [slide_study.sql(query) for query in RECORDED] == recorded, damaged
        assert "Nothing to do" in slide_study("status").out
    assert (
        " ok "
        in slide_study("score", slide_study / "slides/001.tiff", "--experiment", "exp", "--preset", "bwh_biopsy").out
    )


def test_a_live_model_that_cannot_be_remade_is_named_with_the_way_out(bag_study, tmp_path):
    drop_bags(bag_study.add_inbox(), [100])
    bag_study("export", "--experiment", "exp", tmp_path / "backup")
    bag_study.replace("max_epochs = 4", "max_epochs = 1")
    bag_study("run", "exp")
    bag_study("clean", "--yes")
    live = bag_study / bag_study.value("SELECT path FROM model_versions")
    (live / "fold_0.safetensors").write_bytes(b"cut")
    said = bag_study("run", code=1).err
    assert all(part in said for part in ("fold_0.safetensors", str(live), "wsi-assets deploy exp"))
    assert bag_study.sql("FROM scores") == []
    shutil.copytree(tmp_path / "backup", live, dirs_exist_ok=True)
    bag_study("run")
    assert bag_study.sql("SELECT model_version FROM scores") == [(1,)]


def test_a_record_with_no_sound_copy_stops_every_command_until_it_is_salvaged(bag_study):
    bag_study("deploy", "exp")
    for copy in bag_study.folder.glob("store/records/**/deployments.jsonl"):
        copy.write_bytes(copy.read_bytes() + b"junk\n")
    before = bag_study.sql("FROM model_versions")
    for command in (["run"], ["status"], ["clean", "--yes"], ["deploy", "exp"]):
        assert "deployments.jsonl" in bag_study(*command, code=1).err
    assert "exp is now at version 1" in bag_study("doctor", "--salvage").err
    bag_study("run")
    assert bag_study.sql("FROM model_versions") == before
