"""Post each score to its inbox's webhook until that accepts it, signed as Standard Webhooks 1.0 says."""

import hmac
import os
import time
from base64 import b64decode, b64encode
from collections import ChainMap
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from filelock import FileLock
from pydantic_core import to_json

from wsi_assets.drafts import replace_bytes
from wsi_assets.errors import counted, some_of
from wsi_assets.scoring import NOTICE
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.serving.score_log import Score, score_columns, unchained

SECRET_VARIABLE = "WSI_ASSETS_WEBHOOK_SECRET"
_SECRET_BYTES = range(24, 65)
_TIMEOUT_S = 5
_MOST_REFUSALS = 10
"""After so many in a row, the webhook is taken to refuse everything for now."""


class _UnsentError(Exception):
    """No message can be sent now. Its text goes on from "its webhook", and holds neither the URL nor the secret."""


class Outbox:
    """A file for each score that the webhook has yet to accept, whatever it has answered."""

    def __init__(self, store: Path, inbox_id: str) -> None:
        self.folder = store / "outbox" / unchained(inbox_id)

    def expect(self, key: str) -> None:
        """Call before the score is recorded, so that a kill just afterwards loses no message."""
        replace_bytes(self.folder / key, b"")

    def waiting(self, recorded: Container[str]) -> dict[str, str]:
        """Return why each waits, by key: new messages first, then the others as last tried, so none blocks the rest."""
        found = []
        for path in (path for path in self.folder.glob("*") if path.name in recorded):
            with suppress(FileNotFoundError):  # It has just been delivered.
                fault = path.read_text("utf-8", "replace")
                found.append((bool(fault), path.stat().st_mtime_ns, path.name, fault))
        return {key: fault for *_, key, fault in sorted(found)}

    def deliver(self, recorded: Container[str], offer: Callable[[str], str | None]) -> bool:
        """Return whether the webhook seems to be listening. `offer` posts one message, and returns any refusal."""
        refusals = 0
        with FileLock(self.folder.with_name(f"{self.folder.name}.lock")):
            for key in self.waiting(recorded):
                try:
                    fault = offer(key)
                    refusals = refusals + 1 if fault else 0
                except _UnsentError as error:
                    fault, refusals = str(error), _MOST_REFUSALS
                if fault:
                    replace_bytes(self.folder / key, fault.encode())
                else:
                    (self.folder / key).unlink()
                if refusals == _MOST_REFUSALS:
                    return False
        return True


def tell_webhook(inbox: Inbox) -> bool:
    """Post the scores that the webhook has not accepted yet, and return whether it seems to be listening."""
    if not inbox.settings.webhook:
        return True
    scores = _all_scores(inbox)
    read_labels = cache(partial(InboxLabels, inbox))  # At most retries nothing waits, and the sheet is not needed.

    def offer(key: str) -> str | None:
        """A message cannot be taken back, so none goes that may name the wrong patient, or one who has withdrawn."""
        labels = read_labels()
        if labels.fault:
            raise _UnsentError("is sent nothing until the sheet in `labels` is mended")
        case_id = labels.of_score(scores[key]).case_id
        if inbox.plan.files.forgotten.has("patient", case_id):
            return "is sent no score of a patient who has withdrawn, which `forget` erases"
        return _post(inbox, key, _message(inbox, scores[key], case_id))

    return Outbox(inbox.plan.store, inbox.id).deliver(scores, offer)


def undelivered(inbox: Inbox) -> str | None:
    """Say which scores the webhook has not accepted, and why. Its address may hold a secret beyond its host."""
    webhook, scores, outbox = inbox.settings.webhook, _all_scores(inbox), Outbox(inbox.plan.store, inbox.id)
    if not (waiting := outbox.waiting(scores)):
        return None
    kept = f"{counted(len(waiting), 'score is', 'scores are')} kept"
    scan_ids, fault = some_of(scores[key].scan_id for key in waiting), next(reversed(waiting.values()))
    if not webhook:
        return f"its webhook was removed, and {kept} for the next: {scan_ids}. To send none, delete {outbox.folder}."
    again = f"{kept}, to be sent again by `run` or the sensor: {scan_ids}."
    return f"its webhook at {webhook.host} {fault}. {again}" if fault else None


def signed_headers(keys: Sequence[bytes], message_id: str, at: int, body: bytes) -> dict[str, str]:
    """There is a signature for each key, so that a secret can be changed with no message refused."""
    signatures = (b64encode(hmac.digest(key, f"{message_id}.{at}.".encode() + body, "sha256")) for key in keys)
    headers = {"Content-Type": "application/json", "webhook-id": message_id, "webhook-timestamp": str(at)}
    return headers | ({"webhook-signature": " ".join(f"v1,{one.decode()}" for one in signatures)} if keys else {})


def _message(inbox: Inbox, score: Score, case_id: str | None) -> bytes:
    """It says what the score's row in SQL says at this moment."""
    for scorer in (one for one in inbox.with_chains if one.id == score.inbox_id):
        score = scorer.as_it_stands(score, case_id)
    columns = score_columns(score, inbox.plan.store, inbox=inbox.name)
    del columns["settings"], columns["doubts"]
    event = {"type": "score.created", "timestamp": score.scored_at, "case_id": case_id}
    return to_json(event | columns | {"notice": NOTICE}, inf_nan_mode="null")


def _post(inbox: Inbox, key: str, body: bytes) -> str | None:
    import requests  # Slow to import, and most studies have no webhook.

    url, keys = str(inbox.settings.webhook), _signing_keys(inbox.name)
    headers = signed_headers(keys, key, int(time.time()), body)
    try:
        code = requests.post(url, body, headers=headers, timeout=_TIMEOUT_S, allow_redirects=False).status_code
    except requests.RequestException as error:
        raise _UnsentError(f"failed ({type(error).__name__})") from None
    if code in {400, 401, 403} and not keys:
        return f"answered {code} to a message that was not signed, since {SECRET_VARIABLE} was not set"
    return f"answered {code}" if code >= 300 else None


def _signing_keys(inbox: str) -> list[bytes]:
    """An inbox may have a variable of its own. One that is set wrongly never lets a message go unsigned."""
    own = f"{SECRET_VARIABLE}_{inbox.upper().replace('-', '_')}"
    variable = own if own in os.environ else SECRET_VARIABLE
    if variable not in os.environ:
        return []
    with suppress(ValueError):
        keys = [b64decode(secret.removeprefix("whsec_"), validate=True) for secret in os.environ[variable].split()]
        if keys and all(len(key) in _SECRET_BYTES for key in keys):
            return keys
    raise _UnsentError(
        f"is sent nothing, since {variable} is not 24 to 64 bytes in base 64. To make a secret: "
        "echo whsec_$(openssl rand -base64 32)"
    )


def _all_scores(inbox: Inbox) -> Mapping[str, Score]:
    """Return its scores by key, with those of every chain that it has had."""
    return ChainMap(*(scores for id_, scores in inbox.log.by_inbox().items() if unchained(id_) == inbox.id))
