"""Keep a study's files as an earlier release left them, until `clean`."""

import logging
import shutil
from pathlib import Path

from wsi_assets.drafts import discard, put_in_place
from wsi_assets.store.layout import DATABASE
from wsi_assets.store.links import share

WAY_BACK = "before_upgrade"
_NEVER_EDITED = ("store", "reports")
"""Their files are replaced and not written to, apart from records, so a second name costs nothing and keeps each."""
_README = f"""These are the study's files as the earlier release left them. `wsi-assets clean` removes them.
To go back, stop `ui` and every run, and type this in the study's folder. What was done since is then in upgraded/.

    mkdir upgraded && find store reports dagster_home {DATABASE} -prune -exec mv {{}} upgraded/ \\; 2>/dev/null
    mv upgraded/store/{WAY_BACK}/study/* .
"""


def keep_way_back(study_folder: Path) -> None:
    """The caller holds the lock of migrations. A way back that is there already leads further, and stays."""
    if (kept := study_folder / "store" / WAY_BACK).exists():
        return
    discard(draft := kept.with_suffix(".draft"))
    (files := draft / "study").mkdir(parents=True)
    for name in ("store", "reports", "dagster_home", DATABASE):
        if (path := study_folder / name).is_dir():
            copy = _link if name in _NEVER_EDITED else shutil.copy2
            shutil.copytree(path, files / name, True, shutil.ignore_patterns(draft.name), copy)
        elif path.exists():
            shutil.copy2(path, files / name)
    (draft / "README.txt").write_text(_README, encoding="utf-8")
    put_in_place(draft, kept)
    logging.getLogger(__name__).warning("Upgrading the study. Until `clean`, you can go back: see %s/README.txt", kept)


def _link(source: str, target: str) -> None:
    (shutil.copy2 if source.endswith(".jsonl") else share)(Path(source), Path(target))
