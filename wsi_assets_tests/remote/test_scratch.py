import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from wsi_assets.errors import WsiAssetsError
from wsi_assets.remote.staging import Scratch
from wsi_assets_tests.support.processes import wait_for


def use(scratch, *places):
    with scratch.holding(places):
        pass


def test_the_oldest_copy_goes_first_unless_it_is_held(tmp_path):
    scratch = Scratch(tmp_path, 30)
    held, old, recent, new = places = [scratch.place(name, 10) for name in "abcd"]
    with scratch.holding([held]):
        use(scratch, old, recent)
        for moment, place in enumerate(places[:3]):
            os.utime(place, (moment, moment))
        use(scratch, new)
    assert [place.exists() for place in places] == [True, False, True, True]


def test_a_reader_waits_for_room_that_another_holds_but_never_for_itself(tmp_path):
    scratch = Scratch(tmp_path, 15)
    first, second = scratch.place("a", 10), scratch.place("b", 10)
    with ThreadPoolExecutor(1) as pool, patch("wsi_assets.remote.staging.time") as clock:
        with scratch.holding([first]):
            with pytest.raises(WsiAssetsError, match="scratch_gb"):
                use(scratch, second)
            waiting = pool.submit(use, scratch, second)
            wait_for(lambda: clock.sleep.called)
            assert (first.exists(), second.exists()) == (True, False)
        waiting.result()
    assert (first.exists(), second.exists()) == (False, True)


def test_the_lease_of_a_killed_process_holds_nothing(tmp_path):
    scratch = Scratch(tmp_path, 15)
    use(scratch, first := scratch.place("a", 10))
    (tmp_path / "leases/1.1.killed.txt").write_text(first.name)
    use(scratch, scratch.place("b", 10))
    assert not first.exists()
