import numpy as np
import pytest
import torch

import wsi_assets
from wsi_assets.bags.feature_bag import FeatureBag, RowReader
from wsi_assets.bags.files import read_checked_bag, read_placement, read_provenance
from wsi_assets.errors import UnusableSlideError
from wsi_assets.slides.files import scans_in
from wsi_assets_tests.support.studies import draw_bag

FEATURES = np.random.default_rng(0).normal(size=(20, 8)).round(4).astype(np.float32)
NUMBERED, NAMED = "0,1,2,3,4,5,6,7\n", ",".join(f"feat_{at}" for at in range(8))


def rows(form="{row}", features=FEATURES):
    lines = (form.format(at=at, row=",".join(f"{one:.4f}" for one in row)) for at, row in enumerate(features))
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        NUMBERED + rows(),
        rows(),
        rows("{at},{row}"),
        rows("{at}00,512,{row}"),
        NUMBERED.replace("\n", ",8,9\n") + rows("{row},512.0,{at}00.0"),
        rows("{row},1"),
        rows("16,{at},3,{row},0"),
        NUMBERED.replace("\n", ",8\n") + rows("{row},0"),
        rows("patch{at}.jpg,{row}"),
        rows().replace(",", " "),
        "\ufeff" + (NUMBERED + rows() + "\n").replace("\n", "\r\n"),
        (NUMBERED + rows()).replace(",", "\t"),
        (NUMBERED + rows()).replace(",", ";").replace(".", ","),
        "," + NUMBERED + rows("{at},{row}"),
        "Unnamed: 0," + NUMBERED.replace("\n", ",label\n") + rows("{at},{row},1"),
        "file," + NUMBERED + rows("patch{at}.jpg,{row}"),
        f"# {NAMED}\n" + rows(),
        f"file,x,y,{NAMED},label\n" + rows('"a, b.png",{at}00,512,{row},1'),
        ",".join(f'"V{at + 1}"' for at in range(8)) + "\n" + rows('"{at}",{row}'),
        "tile_x,tile_y,area,perimeter,eosin,density,energy,entropy,contrast,solidity,Class\n" + rows("{at},7,{row},0"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_a_table_gives_its_features_and_nothing_else(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert np.array_equal(read_checked_bag(tmp_path / "a.csv"), FEATURES)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.npy", "a.npz", "a.pth"])
def test_every_reader_takes_them(tmp_path, name):
    coords = np.arange(40).reshape(20, 2) // 2 * [256, 0]
    (tmp_path / "a.csv").write_text(NUMBERED + rows())
    np.savetxt(tmp_path / "a.csv.gz", FEATURES)
    np.save(tmp_path / "a.npy", FEATURES.astype(">f8"))
    np.savez_compressed(tmp_path / "a.npz", coords=coords, features=FEATURES)
    torch.save(torch.from_numpy(FEATURES), tmp_path / "a.pth")
    path = tmp_path / name
    assert np.array_equal(FeatureBag.read([path], with_coords=True).features, FEATURES)
    assert np.array_equal(RowReader(path, patches=20).read(np.array([7, 2])), FEATURES[[7, 2]])
    assert read_provenance(path, 8) == {"width": 8}
    placed = read_placement(path, source_mpp=None)
    assert np.array_equal(placed.coords, coords) if name == "a.npz" else placed is None


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("", "no_tissue"),
        (NUMBERED, "no_tissue"),
        (NUMBERED + rows()[:-30], "unreadable"),
        (NUMBERED + rows() + "1,2,,4,5,6,7,8\n", "unreadable"),
        (NUMBERED + "1,2,,4,5,6,7,8\n" + rows(), "unreadable"),
        ("sep=,\n" + NUMBERED + rows(), "unreadable"),
        ("x,y\n0,0\n256,0\n", "unreadable"),
    ],
)
def test_a_table_with_a_gap_is_unusable(tmp_path, text, status):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UnusableSlideError) as unusable:
        read_checked_bag(tmp_path / "a.csv")
    assert unusable.value.status == status


def test_an_array_loses_its_zoom_and_tile_address_but_no_feature_that_is_zero(tmp_path):
    features = FEATURES * np.float32([0, 1, 1, 1, 1, 1, 1, 0])
    for content in (features, np.c_[np.full(20, 16), np.arange(20) % 5, np.arange(20) // 5, features]):
        np.save(tmp_path / "a.npy", content)
        assert np.array_equal(read_checked_bag(tmp_path / "a.npy"), features)


def test_numpys_pickles_are_not_loaded(tmp_path):
    np.save(tmp_path / "a.npy", {"features": FEATURES})
    with pytest.raises(UnusableSlideError, match="plain numbers"):
        read_checked_bag(tmp_path / "a.npy")


def test_a_cohort_and_a_folder_to_score_may_be_tables_but_a_usual_bag_comes_first(bag_study):
    study = wsi_assets.open_study(bag_study.folder)
    before = study.score(bag_study / "bags/s1.pt", experiment="exp")
    (bag_study / "tables").mkdir()
    for name, folder in (("s0", "bags"), ("s1", "tables")):
        np.savetxt(bag_study / folder / f"{name}.csv", torch.load(bag_study / "bags/s1.pt"), delimiter=",")
    columns = ("scan_id", "status", "predicted", "confidence", "seen_in_training")
    assert before["seen_in_training"].to_list() == [True]
    assert study.score(bag_study / "tables", experiment="exp")[columns].rows() == before[columns].rows()
    assert np.array_equal(study.bag("main", "s0").features, draw_bag(0, 0))
    inbox = bag_study.add_inbox()
    np.save(inbox / "again.npy", draw_bag(1, 1))
    np.savetxt(inbox / "new.csv", draw_bag(1, 999), delimiter=",")
    torch.save(draw_bag(0, 998), inbox / "usual.pt")
    (inbox / "log.txt").write_text("Done.")
    study.run("incoming")
    expected = [("again", "ok", True), ("new", "ok", False), ("usual", "ok", False)]
    assert study.sql("SELECT scan_id, status, seen_in_training FROM scores ORDER BY 1").rows() == expected
    assert study.score(inbox, experiment="exp")["scan_id", "status", "seen_in_training"].rows() == expected
    (bag_study / "bags/s1.pt").unlink()
    (bag_study / "tables/s1.csv").rename(bag_study / "bags/s1.csv")
    study.run("main")
    assert study.sql("SELECT status, patches FROM slides WHERE slide_id = 's1'").rows() == [("ok", 7)]
    assert np.array_equal(study.bag("main", "s1").features, draw_bag(1, 1))


def test_an_inbox_takes_tables_and_arrays_but_not_what_lies_beside_its_scans(tmp_path):
    bags = {"a.csv": NUMBERED + rows(), "b.txt": rows(features=FEATURES[:1]).replace(",", " "), "c.npy": "", "d.h5": ""}
    bags["e.csv"] = rows("{at},{row}").replace(",", ";").replace(".", ",")
    others = {
        "d.csv": rows(),
        "list.csv": "slide_id,age,mpp\na,61,0.25\n",
        "log.txt": "\n" + "1.2.840.3 10:00:01.5 " * 9,
    }
    for name, text in (bags | others | {"old.tar.gz": "x"}).items():
        (tmp_path / name).write_text(text)
    np.savetxt(tmp_path / "f.csv.gz", FEATURES)
    assert {path.name for path in scans_in(tmp_path, photos=False)} == {*bags, "f.csv.gz"}
