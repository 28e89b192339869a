"""A study on a mount that not even root may write."""

import errno
import subprocess

from wsi_assets.errors import describe
from wsi_assets_tests.cli.test_faults import small_disk  # noqa: F401
from wsi_assets_tests.support.studies import write_slide


def test_a_read_only_study_scores_and_exports_as_a_writable_one(slide_study, small_disk, tmp_path):  # noqa: F811
    frozen = slide_study.copy_to(small_disk / "study")
    frozen.add_inbox()
    (frozen / "store/drafts" / ("0" * 32)).mkdir(parents=True)  # Something for `clean` to remove.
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
    forgetting = "forget", "p1", "--reason", "withdrew", "--yes"
    for command in (("run",), ("clean", "--yes"), ("deploy", "exp"), ("accept", "incoming"), forgetting):
        said = frozen(*command, code=1).err
        assert "its file system is read-only. Work on a copy" in said
        assert "Errno" not in said


def test_a_file_that_is_another_users_is_named_with_a_remedy():
    said = describe(PermissionError(errno.EACCES, "Permission denied", "/study/store"))
    assert said.startswith("Permission denied for /study/store. Have its owner")
