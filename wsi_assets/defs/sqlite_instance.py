"""The instance class of a study whose history is in SQLite.

The derived settings name it, so every process of `wsi-assets ui` imports this module and gets its two hooks.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Engine, event
from sqlalchemy.engine import Dialect, ExceptionContext

from wsi_assets.defs.corrected_instance import CorrectedInstance
from wsi_assets.defs.history import home_holding, is_damage, note_damage
from wsi_assets.defs.sharing import create_by_umask
from wsi_assets.defs.sqlite_storage import StudyStorage
from wsi_assets.errors import WsiAssetsError


class StudyInstance(CorrectedInstance):
    @staticmethod
    def config_defaults(base_dir: str) -> Mapping[str, Any]:
        """Keep the history beside the owner's settings, one folder up from the derived ones."""
        defaults = CorrectedInstance.config_defaults(str(Path(base_dir).parent))
        ours = defaults["storage"]._replace(module_name=StudyStorage.__module__, class_name=StudyStorage.__name__)
        return {**defaults, "storage": ours}


@event.listens_for(Engine, "do_connect")
def _create_shared(dialect: Dialect, _record: object, arguments: list[str], _options: object) -> None:
    if dialect.name == "sqlite" and home_holding(database := Path(arguments[0])):
        create_by_umask(database)


@event.listens_for(Engine, "handle_error")
def _report_damage(context: ExceptionContext) -> None:
    """Damage deep in a large database shows only when a query reaches it."""
    if is_damage(context.original_exception) and context.engine:
        database = Path(context.engine.url.database or "")
        if home_holding(database):
            with suppress(OSError):
                note_damage(database)
            raise WsiAssetsError(f"{database} is damaged. Run again, which sets it aside: no result is lost.")
