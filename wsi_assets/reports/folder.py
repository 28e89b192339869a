"""The folder of a report: rendering pages into it, and giving it its own copy of every picture and script."""

import hashlib
import re
import shutil
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from wsi_assets.drafts import replace_bytes, replacing
from wsi_assets.errors import counted
from wsi_assets.reports.wording import filled_columns, number
from wsi_assets.scoring import NOTICE

_OUR_NAMES = re.compile(r"pages/\w+-[\w-]*-[0-9a-f]{8}\.html|pictures/[0-9a-f]{24}\.\w+")


class ReportFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._wanted: set[Path] = set()

    def write_page(self, path: str, template: str, **content: Any) -> None:
        html = _templates().get_template(template).render(root="../" * path.count("/"), notice=NOTICE, **content)
        self._write(path, html.encode())

    def write_static(self) -> None:
        scripts = (
            *(files("wsi_assets.reports") / "static").iterdir(),
            files("plotly") / "package_data" / "plotly.min.js",
        )
        for script in scripts:
            self._write(f"static/{script.name}", script.read_bytes())

    def picture(self, source: Path) -> str:
        """Return the copy's path in the report. A picture is copied once, unless it is made again."""
        if source.is_relative_to(self.folder):
            return source.relative_to(self.folder).as_posix()
        stored = source.parts[-4:], source.exists() and source.stat().st_mtime_ns
        name = f"pictures/{hashlib.sha256(repr(stored).encode()).hexdigest()[:24]}{source.suffix}"
        self._wanted.add(target := self.folder / name)
        if not target.exists() and source.exists():
            with replacing(target) as draft:
                shutil.copyfile(source, draft)
        return name

    def remove_the_rest(self) -> None:
        """Remove our pages and pictures that are no longer wanted, and nothing that someone else put there."""
        for path in set(self.folder.glob("p*/*")) - self._wanted:
            if _OUR_NAMES.fullmatch(path.relative_to(self.folder).as_posix()):
                path.unlink()

    def _write(self, name: str, content: bytes) -> None:
        self._wanted.add(target := self.folder / name)
        if not (target.exists() and target.read_bytes() == content):
            replace_bytes(target, content)


def page_of(kind: str, *names: str) -> str:
    """Return a page's path. Any text can name it, and no two names share one, even where case is ignored."""
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", "-".join(names))[:80]
    return f"pages/{kind}-{readable}-{hashlib.sha256(repr(names).encode()).hexdigest()[:8]}.html"


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("wsi_assets.reports"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals["page_of"] = page_of
    environment.filters |= {"counted": counted, "figures": number, "filled_columns": filled_columns}
    return environment
