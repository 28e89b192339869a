"""A study on a mount that not even root may write."""

import subprocess

from wsi_assets_tests.cli.test_faults import small_disk  # noqa: F401
from wsi_assets_tests.support.studies import write_slide


def test_a_read_only_study_scores_and_exports_as_a_writable_one(slide_study, small_disk, tmp_path):  # noqa: F811
    frozen = slide_study.copy_to(small_disk / "study")
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    scoring = "score", write_slide(tmp_path / "new.tiff", seed=77), "--experiment", "exp", "--csv"
    finished = frozen(*scoring)
    assert ",ok," in finished.out
    assert finished == slide_study(*scoring)
    said = frozen("export", "--experiment", "exp", tmp_path / "model").err
    assert "audit log cannot be written (Read-only file system)" in said
    assert (tmp_path / "model/model.json").exists()
    refusal = frozen("export", "--tables", "csv", frozen / "tables", code=1).err
    assert f"Cannot write {frozen / 'tables'}. Read-only file system." in refusal
