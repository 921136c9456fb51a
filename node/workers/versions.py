"""Whether a result is new, already known, a replacement, or too little to replace anything."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, field

from analyzers.dicom.correction_tags import standard_tags, tags_digest
from analyzers.dicom.studies import Study
from analyzers.results import Result
from node.assignments import EarlierResult, Provenance
from node.lifecycle import ResultState

LIMIT_REACHED = "The study has changed so often that the limit on replacements is reached."


@dataclass(frozen=True)
class Known:
    earlier: EarlierResult


@dataclass(frozen=True)
class Withheld:
    why: str


@dataclass(frozen=True)
class New:
    replaces: EarlierResult | None = None

    @property
    def version(self) -> int:
        return self.replaces.version + 1 if self.replaces else 1


Verdict = Known | Withheld | New


def basis_of(result: Result, study: Study, family: str) -> Provenance:
    images = {frame.sop_instance_uid for source in result.inputs.values() for frame in source.frames if frame}
    return _basis(result.analyzer, family, images, study)


def is_outdated(basis: Provenance, study: Study) -> bool:
    """Say whether all its images are here, with other tags: a correction that came after retention."""
    is_here = basis.images <= {instance.sop_instance_uid for instance in study.instances}
    return is_here and _basis(basis.analyzer, basis.family, basis.images, study) != basis


def _basis(analyzer: str, family: str, images: Collection[str], study: Study) -> Provenance:
    # Of the chosen images alone, so that a late dose report with fewer details changes nothing.
    chosen = [instance for instance in study.instances if instance.sop_instance_uid in images]
    patients = {astuple(instance.patient) for instance in chosen}
    identity = _digest(sorted(patients or [astuple(study.patient)]))
    fingerprint = _digest(
        [analyzer, identity, sorted(images), sorted({tags_digest(i, standard_tags(i)) for i in chosen})]
    )
    return Provenance(analyzer, family, identity, frozenset(images), fingerprint)


@dataclass(frozen=True)
class Lineage:
    """A study's earlier results, and the images that the job at hand can see."""

    earlier: Sequence[EarlierResult]  # oldest first
    images: frozenset[str]
    max_replacements: int
    rerun: bool = False
    preferred: Mapping[str, Collection[str]] = field(default_factory=dict)  # by fallback: those above it
    analyzers: Collection[str] = ()  # that the rules let this job run

    def judge(self, bases: Sequence[Provenance]) -> list[Verdict]:
        known = {} if self.rerun else {e.basis.fingerprint: e for e in self.revivable}
        spoken_for = {known[basis.fingerprint].id for basis in bases if basis.fingerprint in known}
        verdicts: list[Verdict] = []
        for basis in bases:
            rivals = [e for e in self.unreplaced if e.basis.family == basis.family and e.id not in spoken_for]
            earlier = known.get(basis.fingerprint)
            verdict = Known(earlier) if earlier else self._against(basis, rivals)
            if isinstance(verdict, New) and verdict.replaces:
                spoken_for.add(verdict.replaces.id)
            verdicts.append(verdict)
        return verdicts

    @property
    def unreplaced(self) -> list[EarlierResult]:
        return [e for e in self.earlier if e.standing is not ResultState.REPLACED]

    @property
    def revivable(self) -> list[EarlierResult]:
        """Once a destination has been told not to use a result, the same images need a new version."""
        return [e for e in self.unreplaced if not e.standing.is_taken_back]

    def in_view(self, earlier: EarlierResult) -> bool:
        """A job that lacks some of a result's images, as after a partial resend, cannot overrule it."""
        return earlier.basis.images <= self.images

    def was_reanalysed(self, earlier: EarlierResult) -> bool:
        """Say whether this job had both the images and the analyzer of an earlier result."""
        return self.in_view(earlier) and earlier.basis.analyzer in self.analyzers

    def _against(self, basis: Provenance, rivals: list[EarlierResult]) -> Verdict:
        if self._is_retracted(basis):
            return Withheld("The result of these images was retracted.")
        # A result that never left the node, and that this job overrules, is simply cancelled.
        rivals = [e for e in rivals if e.offered or not self.in_view(e)]
        for rival in rivals:
            if self._is_fuller(rival, basis):
                return Withheld(f"Version {rival.version}, by {rival.basis.analyzer}, is fuller.")
            if not self.rerun and not _corrects(basis, rival.basis) and self._was_replaced(basis):
                return Withheld("These images gave an earlier version, which has been replaced.")
        related = [e for e in rivals if e.offered and self._may_follow(basis, e)]
        verdict = New(max(related, key=lambda e: len(e.basis.images & basis.images), default=None))
        if verdict.version > 1 + self.max_replacements and not self.rerun:
            return Withheld(LIMIT_REACHED)
        return verdict

    def _is_retracted(self, basis: Provenance) -> bool:
        """Only further images that add to a retracted result follow it: no other series stands in."""
        retracted = (e.basis for e in self.earlier if e.standing is ResultState.RETRACTED)
        return any(old.family == basis.family and not old.images < basis.images for old in retracted)

    def _may_follow(self, basis: Provenance, earlier: EarlierResult) -> bool:
        overlaps = bool(earlier.basis.images & basis.images)
        return overlaps or self.in_view(earlier) or earlier.standing is not ResultState.CURRENT

    def _is_fuller(self, rival: EarlierResult, basis: Provenance) -> bool:
        if self.rerun and rival.standing is not ResultState.CURRENT:
            return False  # someone asks for what the images still give
        if rival.basis.analyzer in self.preferred.get(basis.analyzer, ()) and not self.was_reanalysed(rival):
            return True  # nothing has shown that the preferred analyzer's result is wrong
        if self.in_view(rival):
            return basis.images < rival.basis.images
        return bool(basis.images & rival.basis.images) and len(basis.images) < len(rival.basis.images)

    def _was_replaced(self, basis: Provenance) -> bool:
        return any(earlier.basis.fingerprint == basis.fingerprint for earlier in self.earlier)


def _corrects(basis: Provenance, earlier: Provenance) -> bool:
    """Another patient, or the same images with other tags. A correction may undo an earlier one."""
    return basis.identity != earlier.identity or basis.images == earlier.images


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
