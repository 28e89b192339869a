import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsi_assets.engine.layout import prepare
from wsi_assets.engine.records import Record
from wsi_assets.errors import DamagedRecordError

ENTRIES = [{"number": number, "text": "a\nb\r "} for number in range(4)]


def written(store):
    prepare(store)
    for entry in ENTRIES:
        Record(store, "audit").append(entry)
    return Record(store, "audit"), sorted(store.glob("records/**/audit.jsonl"))


@given(st.integers(0, 1), st.floats(0, 1, exclude_max=True), st.sampled_from(["cut", "flip", "delete"]))
def test_any_damage_to_one_copy_loses_nothing_and_is_mended(tmp_path_factory, which, share, damage):
    record, copies = written(tmp_path_factory.mktemp("store"))
    whole = copies[which].read_bytes()
    at = int(share * len(whole))
    copies[which].write_bytes(whole[:at] + (bytes([whole[at] ^ 1]) + whole[at + 1 :] if damage == "flip" else b""))
    if damage == "delete":
        copies[which].unlink()
    assert list(record.entries()) == ENTRIES
    record.mend()
    assert [copy.read_bytes() for copy in copies] == [whole] * 2


@pytest.mark.parametrize("content", [b"", b"{}", None])
def test_damage_to_both_copies_never_reads_as_empty(tmp_path, content):
    record, copies = written(tmp_path)
    for copy in copies:
        copy.unlink() if content is None else copy.write_bytes(content)
    for use in (record.entries, record.mend):
        with pytest.raises(DamagedRecordError, match=r"audit\.jsonl.*doctor --salvage"):
            use()


def test_a_loss_of_whole_entries_from_both_copies_is_noticed(tmp_path):
    record, copies = written(tmp_path)
    for copy in copies:
        copy.write_bytes(b"".join(copy.read_bytes().splitlines(keepends=True)[:-1]))
    with pytest.raises(DamagedRecordError, match="cut short"):
        record.entries()
    assert record.salvage() == (3, 1)
    assert list(record.entries()) == ENTRIES[:3]


def test_salvage_takes_from_each_copy_what_the_other_lost(tmp_path):
    record, copies = written(tmp_path)
    for number, copy in enumerate(copies, start=1):
        copy.write_bytes(copy.read_bytes().replace(b'"number":%d' % number, b'"number":9'))
    assert record.salvage() == (4, 0)
    assert sorted(entry["number"] for entry in record.entries()) == [0, 1, 2, 3]
    assert len(list(tmp_path.glob("records/**/*.damaged"))) == 2
