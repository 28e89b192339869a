import shutil

from hypothesis import given
from hypothesis import strategies as st

from wsi_assets.serving.inventory import FolderWatch
from wsi_assets.slides.files import scans_in, scans_near

FILES = [
    *("a.svs", "b.pt", "notes.txt", "c.svs.part", ".d.svs", ".hidden/e.svs", "f.vsi", "g.jpg", "h.npy", "a.npy"),
    *("day/a.svs", "day/deep/er/b.NDPI", "fields/1.jpg", "fields/2.jpg", "series/1.dcm", "series/2.dcm"),
    *("m.mrxs", "m/Data0000.dat", "m/Slidedat.ini", "z.ome.zarr/0/0/chunk", "z.ome.zarr/labels/l.tiff"),
]


@given(st.permutations(FILES), st.integers(0, len(FILES)), st.integers(1, 4), st.booleans())
def test_what_is_noticed_as_it_comes_is_what_a_whole_walk_finds(tmp_path_factory, order, before, at_once, photos):
    root = tmp_path_factory.mktemp("watched") / "inbox"

    def write(names):
        for path in (root / name for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"1")

    write(order[:before])
    watch, known = FolderWatch(root), set(scans_in(root, photos=photos))
    for start in range(before, len(order), at_once):
        write(order[start : start + at_once])
        noticed, now = set(scans_near(root, watch.changes(), photos=photos)), set(scans_in(root, photos=photos))
        assert now - known <= noticed <= now
        known = now
    assert watch.changes() == set()


def test_only_the_newcomer_is_looked_at_and_a_file_renamed_over_another_is_one(tmp_path):
    (root := tmp_path / "inbox").mkdir()
    for name in "abc":
        (root / f"{name}.svs").write_bytes(b"1")
    watch = FolderWatch(root)
    for name in ("d.svs", "a.svs"):
        (tmp_path / name).write_bytes(b"2")
        shutil.move(tmp_path / name, root / name)
        assert list(scans_near(root, watch.changes(), photos=False)) == [root / name]
