"""Which edits change which plug-in. None of these is ever built."""

import pytest

from wsi_assets.errors import StudyError
from wsi_assets.plugins.finding import Plugins, code_of

pytestmark = pytest.mark.quick
FILES = {
    "two.py": '''"""Two encoders."""
import math
import wsi_assets
from blocks import narrow, wide

SHARED = 4
WIDTHS = {"first": 8}
WIDTHS["first"] += 0
DEPTHS = [1]
DEPTHS.append(2)
math.floor(5.5)

def scaled(value):
    return value * SHARED

@wsi_assets.register_encoder("first", input_px=64)
def first():
    """Narrow."""
    return narrow(scaled(WIDTHS["first"]))

class Second:
    def __init__(self):
        from parts.late import extra
        self.size = wide(SHARED, DEPTHS, extra)

wsi_assets.register_encoder("second", reads=["table.txt"])(Second)

if __name__ == "__main__":
    print(first())
''',
    "blocks.py": "def narrow(size):\n    return size - 1\n\ndef wide(*sizes):\n    return len(sizes) + 1\n",
    "parts/__init__.py": "",
    "parts/late.py": "from .base import BASE\nextra = BASE + 1\n",
    "parts/base.py": "BASE = 10\nUNUSED = 11\n",
    "table.txt": "1 2 3",
}


def write(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def fingerprints(folder, source="two.py"):
    return {plugin.name: plugin.fingerprint for plugin, _ in Plugins([source], folder).named}


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("two.py", '"""Narrow."""', '"""Thin."""  # A comment.\n', ""),
        ("two.py", "SHARED = 4", "\n\nSHARED   =   (4)", ""),
        ("two.py", "import math\nimport wsi_assets", "import wsi_assets, json\nimport math", ""),
        ("two.py", "print(first())", "print(Second())", ""),
        ("two.py", "def scaled", '@wsi_assets.register_encoder("third")\ndef third(): ...\ndef scaled', ""),
        ("parts/base.py", "UNUSED = 11", "UNUSED = 12", ""),
        ("two.py", "input_px=64", "input_px=96", "first"),
        ("two.py", "value * SHARED", "value + SHARED", "first"),
        ("two.py", '{"first": 8}', '{"first": 9}', "first second"),  # Its += counts for all, and names it.
        ("blocks.py", "size - 1", "size - 2", "first"),
        ("two.py", "self.size", "self.width", "second"),
        ("two.py", "DEPTHS.append(2)", "DEPTHS.append(3)", "second"),
        ("blocks.py", "len(sizes) + 1", "len(sizes) + 2", "second"),
        ("parts/base.py", "BASE = 10", "BASE = 20", "second"),
        ("table.txt", "3", "4", "second"),
        ("two.py", "SHARED = 4", "SHARED = 5", "first second"),
        ("two.py", "floor(5.5)", "floor(6.5)", "first second"),
    ],
)
def test_an_edit_changes_only_the_plugins_that_use_it(tmp_path, file, old, new, changed):
    before = fingerprints(write(tmp_path))
    edit(tmp_path / file, old, new)
    after = fingerprints(tmp_path)
    assert [name for name in before if before[name] != after[name]] == changed.split()


def test_the_hashes_that_exported_models_hold_never_change(tmp_path):
    released = {"first": "ed215dfc95b8f223c5f856ecab790f1f", "second": "b84122de074f0da62f41af8d2cfb9670"}
    assert fingerprints(write(tmp_path)) == released


def test_neither_its_folder_nor_its_files_name_counts(tmp_path):
    (write(tmp_path / "b") / "two.py").rename(tmp_path / "b/renamed.py")
    assert fingerprints(write(tmp_path / "a")) == fingerprints(tmp_path / "b", "renamed.py")
    assert fingerprints(tmp_path / "a", "two") == fingerprints(tmp_path / "b", "renamed.py")


@pytest.mark.parametrize("source", ["two.py", "two"])
def test_a_process_that_outlives_an_edit_runs_the_new_code_and_refuses_the_old(tmp_path, source):
    def first_in(folder):
        return Plugins([source], folder).find("encoder", "first").plugin

    old, elsewhere = first_in(write(tmp_path / "a")), first_in(write(tmp_path / "b"))
    edit(tmp_path / "a/blocks.py", "size - 1", "size - 2")
    assert code_of(first_in(tmp_path / "a")).registration.target() == 30
    assert code_of(elsewhere).registration.target() == 31
    with pytest.raises(StudyError, match=r"plug-in 'first' in .* has changed"):
        code_of(old)
