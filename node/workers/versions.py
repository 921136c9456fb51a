"""Decides whether a result is new, repeats an earlier one, replaces one, or must be withheld."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, field

from analyzers.dicom.correction_tags import tags_digest
from analyzers.dicom.studies import Study
from analyzers.protocol import Analyzer, correction_tags_of
from analyzers.results import Result
from node.assignments import EarlierResult, NewResult, Provenance, ResultContent, digest_of
from node.lifecycle import Explanation, Reason, ResultState
from node.patients import is_clerical_change, patient_in

SAME_SCORE = 0.005  # half of the last digit that a page prints


@dataclass(frozen=True)
class Known:
    """An earlier result has the same fingerprint or says the same, so no objects are made."""

    earlier: EarlierResult


@dataclass(frozen=True)
class Withheld:
    why: Explanation


@dataclass(frozen=True)
class New:
    replaces: EarlierResult | None = None
    first_version: int = 1

    @property
    def version(self) -> int:
        return self.replaces.version + 1 if self.replaces else self.first_version


Decision = Known | Withheld | New


def provenance_of(result: Result, study: Study, family: str, analyzer: Analyzer | None = None) -> Provenance:
    images = {frame.sop_instance_uid for source in result.inputs.values() for frame in source.frames if frame}
    identity, fingerprint = _digests(result.analyzer, images, study, analyzer)
    return Provenance(result.analyzer, family, identity, frozenset(images), fingerprint)


def was_corrected(earlier: Provenance, study: Study, analyzer: Analyzer | None) -> bool:
    """Say whether the study has all of a result's images, but with other tags.

    Intake cannot notice that if retention freed the first copies before the corrected ones arrived.
    """
    has_all = earlier.images <= {instance.sop_instance_uid for instance in study.instances}
    return has_all and _digests(earlier.analyzer, earlier.images, study, analyzer)[1] != earlier.fingerprint


def says_the_same(earlier: EarlierResult, new: NewResult) -> bool:
    """Say whether a reader would gain nothing from a new version, as after a clerical change to the tags."""
    old, found = earlier.content, new.content
    if old is None or not (earlier.header and new.header) or earlier.used_rejected_images:
        return False
    return (
        (earlier.provenance.analyzer, earlier.provenance.images)
        == (new.provenance.analyzer, new.provenance.images)
        and is_clerical_change(patient_in(earlier.header), patient_in(new.header))
        and _statements(old) == _statements(found)
        and all(
            abs(a["score"] - b["score"]) <= SAME_SCORE for a, b in zip(old.scores, found.scores, strict=True)
        )
    )


def _statements(content: ResultContent) -> list[object]:
    """Return all that a result says, as it is printed, except for the values of its scores."""
    legend, measures = content.legend, content.legend.get("measures", {})
    figures = {
        (region, key): f"{value:.{measures[key]['decimals']}f}"
        for region, values in content.measurements.items()
        for key, value in values.items()
        if key in measures and measures[key]["is_reported"]
    }
    inputs = {role: source["uid"] for role, source in content.inputs.items()}
    scores = [(score["task"], score["checksum"], score["finding"]) for score in content.scores]
    words = [legend.get(key) for key in ("summary", "notes", "parameters", "filing")]
    return [figures, inputs, scores, list(content.warnings), words]


def _digests(name: str, images: Collection[str], study: Study, analyzer: Analyzer | None) -> tuple[str, str]:
    # Only the chosen images count, so that a late dose report with fewer details changes nothing.
    chosen = [instance for instance in study.instances if instance.sop_instance_uid in images]
    patients = {astuple(instance.patient) for instance in chosen}
    identity = digest_of(sorted(patients or [astuple(study.patient)]))
    tags = {tags_digest(instance, correction_tags_of(analyzer, instance)) for instance in chosen}
    return identity, digest_of([name, identity, sorted(images), sorted(tags)])


@dataclass(frozen=True)
class VersionHistory:
    """A study's earlier results, and what the running job has to compare them with."""

    earlier: Sequence[EarlierResult]  # oldest first
    images: frozenset[str]  # the SOP Instance UIDs that the job was given
    max_replacements: int
    rerun: bool = False
    preferred: Mapping[str, Collection[str]] = field(default_factory=dict)  # by fallback: those up its chain
    analyzers: Collection[str] = ()  # the ones that the rules let this job run
    first_version: int = 1  # higher if the PACS may have copied earlier versions here from another study

    def decide(self, new_results: Sequence[NewResult]) -> list[Decision]:
        """Decide on each new result. An earlier result is repeated or replaced by at most one of them."""
        known = [None if self.rerun else self._repeated_by(new) for new in new_results]
        matched = {same.id for same in known if same}
        decisions: list[Decision] = []
        for new, same in zip((each.provenance for each in new_results), known, strict=True):
            family = [e for e in self.unreplaced if e.provenance.family == new.family and e.id not in matched]
            decision = Known(same) if same else self._decide(new, family)
            if isinstance(decision, New) and decision.replaces:
                matched.add(decision.replaces.id)
            decisions.append(decision)
        return decisions

    @property
    def unreplaced(self) -> list[EarlierResult]:
        return [e for e in self.earlier if e.state is not ResultState.REPLACED]

    @property
    def confirmable(self) -> list[EarlierResult]:
        """Once a destination has been told not to use a result, the same images need a new version."""
        return [e for e in self.unreplaced if not e.state.is_taken_back]

    def has_images_of(self, earlier: EarlierResult) -> bool:
        """A job that lacks some of a result's images, as after a partial resend, cannot overrule it."""
        return earlier.provenance.images <= self.images

    def was_reanalysed(self, earlier: EarlierResult) -> bool:
        """Say whether this job had both the images and the analyzer of an earlier result."""
        return self.has_images_of(earlier) and earlier.provenance.analyzer in self.analyzers

    def _repeated_by(self, new: NewResult) -> EarlierResult | None:
        newest_first, fingerprint = self.confirmable[::-1], new.provenance.fingerprint
        identical = (earlier for earlier in newest_first if earlier.provenance.fingerprint == fingerprint)
        alike = (earlier for earlier in newest_first if says_the_same(earlier, new))
        return next(identical, None) or next(alike, None)

    def _decide(self, new: Provenance, family: list[EarlierResult]) -> Decision:
        if self._is_retracted(new):
            return Withheld(Reason.IMAGES_RETRACTED.explain())
        # A result that was never offered, and that this job overrules, is just cancelled.
        others = [e for e in family if e.was_offered or not self.has_images_of(e)]
        for other in others:
            if self._is_more_complete(other, new):
                details = {"version": other.version, "analyzer": other.provenance.analyzer}
                return Withheld(Reason.FULLER_VERSION.explain(**details))
            if not self.rerun and not _is_correction(new, other.provenance) and self._was_made_before(new):
                return Withheld(Reason.ALREADY_REPLACED.explain())
        replaceable = [e for e in others if e.was_offered and self._may_replace(new, e)]
        if self.rerun and not replaceable:  # an unsent result may have been read in the console
            replaceable = [e for e in family if e.provenance.fingerprint == new.fingerprint]
        closest = max(replaceable, key=lambda e: len(e.provenance.images & new.images), default=None)
        decision = New(closest, self.first_version)
        if decision.version > self.first_version + self.max_replacements and not self.rerun:
            return Withheld(Reason.VERSION_LIMIT.explain())
        return decision

    def _is_retracted(self, new: Provenance) -> bool:
        """After a retraction, a result is made only from all the same images and some more."""
        retracted = (e.provenance for e in self.earlier if e.state is ResultState.RETRACTED)
        return any(old.family == new.family and not old.images < new.images for old in retracted)

    def _may_replace(self, new: Provenance, earlier: EarlierResult) -> bool:
        overlaps = bool(earlier.provenance.images & new.images)
        return overlaps or self.has_images_of(earlier) or earlier.state is not ResultState.CURRENT

    def _is_more_complete(self, earlier: EarlierResult, new: Provenance) -> bool:
        old = earlier.provenance
        if earlier.used_rejected_images:
            return False
        if self.rerun and earlier.state is not ResultState.CURRENT:
            return False  # an administrator asks for whatever the images still give
        if old.analyzer in self.preferred.get(new.analyzer, ()) and not self.was_reanalysed(earlier):
            return True  # nothing has shown that the preferred analyzer's result is wrong
        if self.has_images_of(earlier):
            return new.images < old.images
        return bool(new.images & old.images) and len(new.images) < len(old.images)

    def _was_made_before(self, new: Provenance) -> bool:
        return any(earlier.provenance.fingerprint == new.fingerprint for earlier in self.earlier)


def _is_correction(new: Provenance, earlier: Provenance) -> bool:
    """Another patient, or the same images with other tags. A correction may undo an earlier correction."""
    return new.identity != earlier.identity or new.images == earlier.images
