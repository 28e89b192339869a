"""Every score that a study has stored. A score outlives its file, so these are listed rather than planned."""

from functools import cache
from pathlib import Path

from wsi_assets.store.artifacts import Artifact, Summary


def stored_scores(store: Path, inbox: str) -> dict[str, Summary]:
    """Return an inbox's scores by key."""
    scores = {folder.name: _score(store, folder.name) for folder in (store / "scan_score").glob("??/*")}
    return {key: score for key, score in scores.items() if score["inbox"] == inbox}


@cache  # Artefacts never change, and a sensor asks every few seconds.
def _score(store: Path, key: str) -> Summary:
    return Artifact(store, "scan_score", key).summary()
