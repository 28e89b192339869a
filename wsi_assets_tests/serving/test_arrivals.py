import shutil
import time

import pytest

from wsi_assets.operations.opening import open_live_study
from wsi_assets.serving.inventory import take_inventory
from wsi_assets.slides.synthetic import draw_slide
from wsi_assets_tests.support.mirax import write_mrxs
from wsi_assets_tests.support.studies import make_bag_study


@pytest.fixture
def inbox(tmp_path, monkeypatch):
    """An inbox that settles in ten seconds. `inbox(seconds)` looks at it that much later."""
    folder = make_bag_study(tmp_path, patients=2).add_inbox(settle_seconds=10)
    clock = [time.time()]
    monkeypatch.setattr(time, "time", lambda: clock[0])

    def look(seconds):
        clock[0] += seconds
        found = take_inventory(open_live_study(tmp_path).inbox("incoming"))
        return sorted(scan.scan_id for scan in found.new)

    look.folder = folder
    return look


def test_a_file_arrives_once_it_has_been_still(inbox):
    (inbox.folder / "a.svs").write_bytes(b"1")
    assert inbox(0) == inbox(5) == []
    (inbox.folder / "a.svs").write_bytes(b"12")
    assert inbox(60) == []  # Its date is old by now, but one look proves nothing.
    assert inbox(11) == ["a"]


def test_an_mrxs_waits_for_every_data_file(inbox, tmp_path):
    write_mrxs(inbox.folder / "a.mrxs", draw_slide("glands", seed=0, mpp=2))
    shutil.move(inbox.folder / "a/Data0000.dat", tmp_path)
    assert inbox(0) == inbox(100) == []
    shutil.move(tmp_path / "Data0000.dat", inbox.folder / "a")
    assert (inbox(1), inbox(11)) == ([], ["a"])


def test_a_data_folder_arrives_without_its_mrxs_and_is_one_scan_with_it(inbox, tmp_path):
    write_mrxs(inbox.folder / "a.1.mrxs", draw_slide("glands", seed=0, mpp=2))
    for name in ("a.1.mrxs", "a.1/Data0000.dat"):
        shutil.move(inbox.folder / name, tmp_path)
    assert inbox(0) == inbox(100) == []
    for name, folder in (("Data0000.dat", "a.1"), ("a.1.mrxs", ".")):
        shutil.move(tmp_path / name, inbox.folder / folder)
        assert (inbox(1), inbox(11)) == ([], ["a.1"])


@pytest.mark.real_data
def test_a_real_mrxs_caught_half_way_waits_ten_minutes_for_its_row(inbox, data):
    shutil.copytree(data / "slides/mrxs-metadata-only", inbox.folder, dirs_exist_ok=True)
    assert inbox(0) == inbox(500) == []
    assert len(inbox(200)) == 1


def test_a_dicom_folder_is_one_scan_and_stray_files_are_none(inbox):
    for name in ("day 1/case/0.dcm", "day 1/case/1.dcm", "b.svs.part", ".b.svs", "notes.txt", "TCGA-1.a.b.SVS"):
        (inbox.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (inbox.folder / name).write_bytes(b"1")
    assert (inbox(0), inbox(11)) == ([], ["TCGA-1.a.b", "day 1/case"])


def test_the_first_of_two_files_with_one_stem_keeps_its_id(inbox):
    (inbox.folder / "a.svs").write_bytes(b"1")
    assert (inbox(0), inbox(11)) == ([], ["a"])
    (inbox.folder / "a.ndpi").write_bytes(b"2")
    assert (inbox(0), inbox(11)) == (["a"], ["a", "a.ndpi"])
