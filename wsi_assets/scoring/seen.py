"""Whom a model or an encoder trained on, as hashes of patients' ids and of files.

Anyone can confirm a guess against a plain hash, so those stay in the study. Whatever is handed on holds them *sealed*:
keyed with a secret of the user's, and written after that secret's name and a colon.
"""

import hmac
import os
import secrets
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import platformdirs
from safetensors import SafetensorError, safe_open

from wsi_assets.cohorts.spellings import skeleton, usual_spellings
from wsi_assets.digests import digest
from wsi_assets.errors import StudyError

SECRET_VARIABLE = "WSI_ASSETS_SECRET_FILE"
UNKNOWN = "unknown:"
"""Stands for patients of whom there is no list. It reads as a hash that no secret opens."""
_SHORTEST_SECRET = 32


class Seen:
    """Hashes, plain or sealed, as this user can read them."""

    def __init__(self, hashes: Iterable[str]) -> None:
        self._hashes = frozenset(hashes)
        names = {one.partition(":")[0] for one in self._hashes if ":" in one}
        secret = _secret() if names else None
        self._secret = secret if secret and _name_of(secret) in names else None
        self.has_unknown_patients = len(names) > bool(self._secret)

    def includes(self, patient: str | None = None, files: Iterable[str] = ()) -> bool | None:
        """Look for a patient's id, or for any hash of a file. Return None where that cannot be known."""
        if not self._hashes:
            return False
        asked = [*files, *map(patient_hash, usual_spellings(patient) if patient else ())]
        if not self._hashes.isdisjoint([*asked, *(_sealed(asked, self._secret) if self._secret else ())]):
            return True
        return None if self.has_unknown_patients else False


def patient_hash(patient: str) -> str:
    return digest("patient", patient.casefold())


def patient_hashes(patients: Iterable[str]) -> set[str]:
    """Return what to store, so that `007` is later known as `7` too."""
    return {patient_hash(spelling) for patient in patients for spelling in (patient, skeleton(patient))}


def sealed(hashes: Iterable[str]) -> list[str]:
    """Seal those that are still plain. The first use makes the secret."""
    given = set(hashes)
    plain = {one for one in given if ":" not in one}
    return sorted([*(given - plain), *(_sealed(plain, _secret(create=True)) if plain else ())])


def also_sealed(plain: Collection[str]) -> set[str]:
    """Return the hashes in both forms. A user who has no secret has sealed nothing."""
    secret = _secret()
    return {*plain, *(_sealed(plain, secret) if secret else ())}


def seen_by_weights(weights: Path) -> frozenset[str]:
    """Return the hashes that HiDisc's weights carry. Other weights carry none."""
    if weights.suffix != ".safetensors":
        return frozenset()
    try:
        with safe_open(weights, "numpy") as file:
            return frozenset((file.metadata() or {}).get("seen", "").split())
    except SafetensorError as error:
        raise StudyError(f"{weights} is damaged: {error}. Fetch it again.") from None


def seal_weights(copy: Path) -> None:
    """Rewrite a copy of weights that an earlier release trained, and so gave plain hashes."""
    found = seen_by_weights(copy)
    hashes = sealed(found)
    if hashes != sorted(found):
        from safetensors.torch import load, save  # Imports PyTorch.

        copy.write_bytes(save(load(copy.read_bytes()), metadata={"seen": " ".join(hashes)}))


def _sealed(plain: Iterable[str], secret: bytes) -> list[str]:
    name = _name_of(secret)
    return [f"{name}:{hmac.digest(secret, one.encode(), 'sha256')[:16].hex()}" for one in plain]


def _name_of(secret: bytes) -> str:
    return hmac.digest(secret, b"name", "sha256")[:6].hex()


def secret_file() -> Path:
    named = os.environ.get(SECRET_VARIABLE)
    return Path(named).expanduser() if named else platformdirs.user_config_path("wsi-assets") / "secret"


def _secret(*, create: bool = False) -> bytes:
    """Return nothing if there is none."""
    file = secret_file()
    try:
        if create and not file.exists():
            _write_secret(file)
        secret = file.read_bytes().strip()
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not create:
            return b""
        raise StudyError(
            f"The secret that hides patients' ids cannot be kept in {file}: {error.strerror}. "
            f"Set {SECRET_VARIABLE} to a file that you can use."
        ) from None
    if len(secret) < _SHORTEST_SECRET:
        raise StudyError(f"The secret in {file} is under {_SHORTEST_SECRET} characters. Restore it, or delete it.")
    return secret


def _write_secret(file: Path) -> None:
    """Of two processes that make one at the same time, the first to link its own wins."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=file.parent, buffering=0) as draft, suppress(FileExistsError):
        draft.write(f"{secrets.token_hex(_SHORTEST_SECRET)}\n".encode())
        os.fsync(draft.fileno())
        file.hardlink_to(draft.name)
