"""The code location that `wsi-assets ui` serves: the study that WSI_ASSETS_STUDY names."""

import gc
import logging
import os
from functools import cache

import dagster as dg
from dagster._core.errors import DagsterUserCodeProcessError
from dagster_shared.error import SerializableErrorInfo

from wsi_assets.defs.definitions import definitions_of
from wsi_assets.defs.instance import OwnStudy
from wsi_assets.errors import WsiAssetsError, describe

_instance = cache(dg.DagsterInstance.get)


class ServedStudy(OwnStudy):
    """A wsi-assets study."""

    def instance_of(self, context: dg.SensorEvaluationContext) -> dg.DagsterInstance:
        """Dagster would open it anew for each tick, which costs more than a look at a small study."""
        return _instance()

    def failure_of(self, error: WsiAssetsError) -> Exception:
        """Dagster takes this for an error of another process, and so shows the message with no traceback."""
        described = SerializableErrorInfo(message=describe(error), stack=[], cls_name=type(error).__name__)
        return DagsterUserCodeProcessError.from_error_info(described)  # type: ignore[no-any-return, no-untyped-call]


class _WithoutRunEvents(logging.Logger):
    """Each run's page has them. Dagster prints them through the logger class, unless each run's config says not to."""

    def filter(self, record: logging.LogRecord) -> bool:
        return not hasattr(record, "dagster_meta") and bool(super().filter(record))


gc.set_threshold(50_000)  # A large plan is many small objects, none of them garbage.
logging.setLoggerClass(_WithoutRunEvents)
_study = ServedStudy(folder=os.environ["WSI_ASSETS_STUDY"])
with _study.plain_errors():
    defs = dg.Definitions.merge(definitions_of(_study), dg.Definitions(executor=dg.in_process_executor))
