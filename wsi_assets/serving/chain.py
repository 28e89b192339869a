"""What `then` adds to an inbox."""

from collections.abc import Iterator
from dataclasses import replace

from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.model_versions import ModelVersions
from wsi_assets.serving.score_log import CHAIN_MARK, Score


class Chain(Inbox):
    """A second experiment, which takes an inbox's scans of some classes. Its scores and partitions are its own."""

    def __init__(self, first: Inbox, versions: ModelVersions) -> None:
        name, id_ = f"{first.name}{CHAIN_MARK}{versions.name}", f"{first.id}{CHAIN_MARK}{versions.id}"
        super().__init__(first.plan, name, id_, versions, first.log)
        self.first = first
        self.settings = first.settings.model_copy(
            update={"experiment": versions.name, "model_folder": None, "then": {}, "early_stop": False}
        )

    def scan_ids(self) -> Iterator[str]:
        return (one for one in self.known_files if self.first.chain_after(self.first.present_score(one)) is self)

    def present_score(self, scan_id: str) -> Score | None:
        """A scan has a score here only while the first model sends it here, and only for the same file."""
        first = self.first.present_score(scan_id)
        if first is None or self.first.chain_after(first) is not self:
            return None
        of_file = (score for score in self.log.of_scan(self.id, scan_id) if score.fingerprint == first.fingerprint)
        return max(of_file, key=self.precedence, default=None)

    def as_it_stands(self, score: Score, patient: str | None = None) -> Score:
        """If the class that sent a scan here is in doubt, this model may not be the one for it at all."""
        own, first = super().as_it_stands(score, patient), self.first.present_score(score.scan_id)
        if first and self.sent_as(score) and self.first.as_it_stands(first).prediction.doubtful:
            return replace(own, prediction=own.prediction.doubted(["The score that sent it here is doubtful."]))
        return own

    def sent_as(self, score: Score) -> str | None:
        """Return the class that the first model gives the scan, if this is its present score here."""
        first = self.first.present_score(score.scan_id)
        return first.prediction.predicted if first and score == self.present_score(score.scan_id) else None

    def first_scan(self, scan_id: str) -> None:
        """A chain has no first scans: only the inbox's own model compares a rescan with its first scan."""
