"""Find what is wrong with an inbox's settings, before any scan waits for it."""

from wsi_assets.errors import StudyError, blaming, suggest
from wsi_assets.serving.early_stop import require_safe_to_sample
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_labels import InboxLabels


def check_inbox(inbox: Inbox) -> None:
    _ = (
        inbox.settings_hash(""),
        inbox.model_identity,
    )  # These read the preset, the first scans' sheet and any model folder.
    with blaming(inbox.table):
        if inbox.settings.early_stop:
            require_safe_to_sample(None, inbox.experiment)
        for name in inbox.then:
            _require_class(inbox, name)
    for one in inbox.with_chains:
        InboxLabels(one).check()


def _require_class(inbox: Inbox, name: str) -> None:
    """`then` may name a class that only the next deployment will have."""
    classes = list(inbox.model.classes) if inbox.can_score and inbox.model else []
    if name not in classes and inbox.versions:
        classes += inbox.plan.design(inbox.versions.name).target.classes
    if not classes:
        raise StudyError("then goes by a scan's class, and this model predicts a number. Remove it.")
    if name not in classes:
        raise StudyError(f"then names '{name}', which is no class of the first model. {suggest(name, classes)}")
