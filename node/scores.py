"""How a score is recorded, and whether it may leave the node."""

from typing import TYPE_CHECKING, Any

from analyzers.results import Score

if TYPE_CHECKING:
    from node.config import Config


def score_entry(score: Score) -> dict[str, Any]:
    """A score as in result.json. Only a validated model says whether its finding is present."""
    return {
        "model": score.model,
        "task": score.task,
        "evidence": str(score.evidence),
        "score": round(float(score.value), 4),
        "finding": bool(score.verdict.is_present) if score.verdict else None,
        "checksum": score.checksum,
    }


def may_leave(research_model: str | None, config: "Config") -> bool:
    """`research_model` is None for measurements and validated scores, which always may."""
    allowed = config.research_scores
    return research_model is None or (allowed if isinstance(allowed, bool) else research_model in allowed)
