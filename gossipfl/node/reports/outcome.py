"""How a round ended: the closing summary, and result.json."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from gossipfl.protocol.scores import baseline
from gossipfl.protocol.versions import Version, scores_as_json
from gossipfl.protocol.work import greater
from gossipfl.store.checkpoints import Totals


@dataclass(frozen=True)
class Outcome:
    """What one device knows at the end of a round."""

    current: Version
    published: Version  # the same, unless the round's version was held back
    left_early: bool  # the node gave up waiting for the fleet
    missing: dict[str, int]  # by node, the samples that were trained and are not in the round's version
    final: bool  # neither of those, though a faulty peer's work may be missing
    metrics: dict[str, float]  # the current version's, on this device
    totals: Totals
    agreed_with: tuple[str, ...]
    rollbacks: int
    classes: tuple[str, ...]

    @property
    def model_sha256(self) -> str:
        return self.current.sha256

    @property
    def fleet_samples_trained(self) -> int:
        return self.current.total_work

    def as_json(self) -> dict[str, Any]:
        published, scores = self.published, scores_as_json(self.current)
        verdict = {"version": published.number, "sha256": published.sha256, "reason": published.worse}
        return {
            **asdict(self.totals),
            "model_sha256": self.model_sha256,
            "version": self.current.number,
            "final": self.final,
            "metrics": self.metrics,
            "fleet_metrics": scores.pop("metrics"),
            **scores,
            "baseline_metrics": baseline(self.current.figures()),
            "held_out": not self.current.figures().seen,
            "agreed_with": list(self.agreed_with),
            "fleet_samples_trained": self.fleet_samples_trained,
            "work_by_node": self.current.work,
            "missing_work": greater(self.missing, published.left_out),
            "held_back": None if published.sha256 == self.model_sha256 else verdict,
            "rollbacks": self.rollbacks,
            "classes": list(self.classes),
        }
