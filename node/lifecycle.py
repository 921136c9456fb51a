"""The states of jobs, results, deliveries and fetches, the events that change them, and the reasons why.

`TRANSITIONS` is the whole state machine. The ledger changes a state only through `Transaction.apply`, which
looks the event up here. The diagrams in docs/architecture.md are tested against this table.
The enums' values are stored in the ledger, so changing one needs a migration.
"""

from enum import Enum, StrEnum, auto
from typing import NamedTuple


class JobState(StrEnum):
    """A job is one analysis of one study."""

    SETTLING = "settling"  # it waits in case more images arrive
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


class ResultState(StrEnum):
    """An object is *offered* just before it is sent. From then on the destination may have a copy."""

    CURRENT = "current"
    FLAGGED = "flagged"  # it was offered and is now outdated, and no destination has been told yet
    REPLACED = "replaced"  # a newer version has been offered
    WITHDRAWN = "withdrawn"  # a withdrawal page has been offered
    RETRACTED = "retracted"  # by an administrator. Its images give no new result until a rerun
    CANCELLED = "cancelled"  # it became outdated before any destination had a copy
    WITHHELD = "withheld"  # no objects were made, for the `Reason` stored with it

    @property
    def is_taken_back(self) -> bool:
        return self in (ResultState.WITHDRAWN, ResultState.RETRACTED)


class DeliveryState(StrEnum):
    """A delivery is one object owed to one destination."""

    HELD = "held"  # until a person releases it
    HELD_BACK = "held back"  # a research score, until the config allows it and a person releases it
    PENDING = "pending"
    SENT = "sent"
    PARKED = "parked"  # it cannot be sent, and is not tried again until a person asks
    CANCELLED = "cancelled"
    REJECTED = "rejected"  # the destination's own rejection note names the object


class CommitmentState(StrEnum):
    """Storage commitment of a sent object. It is None where the destination is not asked for it."""

    AWAITED = "awaited"
    COMMITTED = "committed"
    UNCONFIRMED = "unconfirmed"  # the node has stopped asking


class FetchState(StrEnum):
    """A fetch is one study that a back-fill retrieves from a peer."""

    WANTED = "wanted"
    RETRIEVING = "retrieving"
    RETRIEVED = "retrieved"
    FAILED = "failed"


WAITING_JOB_STATES = (JobState.SETTLING, JobState.QUEUED)
LIVE_JOB_STATES = (*WAITING_JOB_STATES, JobState.RUNNING)
VALID_OR_FLAGGED = (ResultState.CURRENT, ResultState.FLAGGED)  # a job may confirm such a result
UNSENT_STATES = (DeliveryState.HELD, DeliveryState.HELD_BACK, DeliveryState.PENDING, DeliveryState.PARKED)
OPEN_COMMITMENT_STATES = (CommitmentState.AWAITED, CommitmentState.UNCONFIRMED)


class Event(Enum):
    # Of a job
    STUDY_CHANGED = auto()
    SETTLED = auto()
    CLAIMED = auto()
    ATTEMPT_LOST = auto()
    RESULTS_RECORDED = auto()
    OUT_OF_ATTEMPTS = auto()
    JOB_CANCELLED = auto()
    # Of a result
    CONFIRMED = auto()
    OUTDATED_AFTER_OFFER = auto()
    OUTDATED_BEFORE_OFFER = auto()
    NEW_VERSION_OFFERED = auto()
    WITHDRAWAL_OFFERED = auto()
    NOBODY_LEFT_TO_TELL = auto()
    RETRACTED = auto()
    RERUN_AFTER_OFFER = auto()
    RERUN_BEFORE_OFFER = auto()
    # Of a delivery
    RELEASED = auto()
    RETRIED = auto()
    SEND_REQUESTED = auto()
    REJECTED_BY_PEER = auto()
    STORED = auto()
    REFUSED = auto()
    RESEARCH_DISALLOWED = auto()
    DELIVERY_CANCELLED = auto()
    NOT_KEPT = auto()
    REPEATEDLY_NOT_KEPT = auto()
    # Of a delivery's storage commitment
    COMMITMENT_NEEDED = auto()
    COMMITMENT_REPORTED = auto()
    COMMITMENT_ABANDONED = auto()
    COMMITMENT_FAILED = auto()
    # Of a fetch
    REQUESTED = auto()
    RETRIEVAL_STARTED = auto()
    RETRIEVAL_FINISHED = auto()
    RETRIEVAL_INTERRUPTED = auto()
    FETCH_ABANDONED = auto()


State = JobState | ResultState | DeliveryState | CommitmentState | FetchState | None


class Transition(NamedTuple):
    sources: tuple[State, ...]
    target: State
    column: str = "state"


_Job, _Result, _Delivery, _Fetch = JobState, ResultState, DeliveryState, FetchState
_WITH_OBJECTS = tuple(state for state in ResultState if state is not ResultState.WITHHELD)
_AFTER_OFFER = (_Delivery.PENDING, _Delivery.SENT, _Delivery.PARKED, _Delivery.CANCELLED)

TRANSITIONS = {
    Event.STUDY_CHANGED: Transition(WAITING_JOB_STATES, _Job.SETTLING),
    Event.SETTLED: Transition((_Job.SETTLING,), _Job.QUEUED),
    Event.CLAIMED: Transition((_Job.QUEUED,), _Job.RUNNING),
    Event.ATTEMPT_LOST: Transition((_Job.RUNNING,), _Job.QUEUED),
    Event.RESULTS_RECORDED: Transition((_Job.RUNNING,), _Job.DONE),
    Event.OUT_OF_ATTEMPTS: Transition((_Job.RUNNING,), _Job.FAILED),
    Event.JOB_CANCELLED: Transition(LIVE_JOB_STATES, _Job.CANCELLED),
    #
    Event.CONFIRMED: Transition(VALID_OR_FLAGGED, _Result.CURRENT),
    Event.OUTDATED_AFTER_OFFER: Transition((_Result.CURRENT,), _Result.FLAGGED),
    # A flagged result counts as never offered once every destination is known to have refused it.
    Event.OUTDATED_BEFORE_OFFER: Transition(VALID_OR_FLAGGED, _Result.CANCELLED),
    # A new version may be held for long, and anything may happen to the earlier one meanwhile.
    Event.NEW_VERSION_OFFERED: Transition(_WITH_OBJECTS, _Result.REPLACED),
    Event.WITHDRAWAL_OFFERED: Transition((_Result.FLAGGED,), _Result.WITHDRAWN),
    Event.NOBODY_LEFT_TO_TELL: Transition((_Result.FLAGGED,), _Result.WITHDRAWN),
    Event.RETRACTED: Transition((*VALID_OR_FLAGGED, _Result.WITHDRAWN), _Result.RETRACTED),
    Event.RERUN_AFTER_OFFER: Transition((_Result.RETRACTED,), _Result.WITHDRAWN),
    Event.RERUN_BEFORE_OFFER: Transition((_Result.RETRACTED,), _Result.CANCELLED),
    #
    Event.RELEASED: Transition((_Delivery.HELD, _Delivery.HELD_BACK), _Delivery.PENDING),
    Event.RETRIED: Transition((_Delivery.PARKED, _Delivery.PENDING), _Delivery.PENDING),
    Event.SEND_REQUESTED: Transition((*UNSENT_STATES, _Delivery.CANCELLED), _Delivery.PENDING),
    Event.REJECTED_BY_PEER: Transition(_AFTER_OFFER, _Delivery.REJECTED),
    # A delivery may be cancelled while its object is on the wire. The destination then has it all the same.
    Event.STORED: Transition((_Delivery.PENDING, _Delivery.CANCELLED), _Delivery.SENT),
    Event.REFUSED: Transition((_Delivery.PENDING,), _Delivery.PARKED),
    Event.RESEARCH_DISALLOWED: Transition((_Delivery.PENDING,), _Delivery.HELD_BACK),
    Event.DELIVERY_CANCELLED: Transition(UNSENT_STATES, _Delivery.CANCELLED),
    Event.NOT_KEPT: Transition((_Delivery.SENT,), _Delivery.PENDING),
    Event.REPEATEDLY_NOT_KEPT: Transition((_Delivery.SENT,), _Delivery.PARKED),
    #
    Event.COMMITMENT_NEEDED: Transition((None,), CommitmentState.AWAITED, "commitment"),
    Event.COMMITMENT_REPORTED: Transition(OPEN_COMMITMENT_STATES, CommitmentState.COMMITTED, "commitment"),
    Event.COMMITMENT_ABANDONED: Transition(OPEN_COMMITMENT_STATES, CommitmentState.UNCONFIRMED, "commitment"),
    Event.COMMITMENT_FAILED: Transition((CommitmentState.AWAITED,), None, "commitment"),
    # `studies fetch` may ask for a study again, or cancel it, at any moment of its retrieval.
    Event.REQUESTED: Transition(tuple(_Fetch), _Fetch.WANTED),
    Event.RETRIEVAL_STARTED: Transition((_Fetch.WANTED, _Fetch.RETRIEVING), _Fetch.RETRIEVING),
    Event.RETRIEVAL_FINISHED: Transition((_Fetch.RETRIEVING, _Fetch.WANTED, _Fetch.FAILED), _Fetch.RETRIEVED),
    Event.RETRIEVAL_INTERRUPTED: Transition((_Fetch.RETRIEVING, _Fetch.WANTED), _Fetch.WANTED),
    Event.FETCH_ABANDONED: Transition((_Fetch.RETRIEVING, _Fetch.WANTED), _Fetch.FAILED),
}


class TransitionError(Exception):
    """The table does not allow an event in a row's state. It is a bug, so the transaction rolls back."""


def allows(state: State, event: Event) -> bool:
    # By identity: states of different kinds are equal if their values are, as with "cancelled".
    return any(state is source for source in TRANSITIONS[event].sources)


def next_state(state: State, event: Event) -> State:
    if not allows(state, event):
        raise TransitionError(f"{event} is not allowed in the state {state!r}.")
    return TRANSITIONS[event].target


class Reason(StrEnum):
    """Why a result or delivery is in its state. Code compares these codes; people read their sentences."""

    PATIENT_CHANGED = "patient_changed"
    TAGS_CORRECTED = "tags_corrected"
    IMAGES_MOVED = "images_moved"
    IMAGES_REJECTED = "images_rejected"
    NOT_CONFIRMED = "not_confirmed"
    RERUN = "rerun"
    REJECTED_BY_PEER = "rejected_by_peer"
    REPLACED = "replaced"
    RETRACTED = "retracted"
    IMAGES_RETRACTED = "images_retracted"
    FULLER_VERSION = "fuller_version"
    ALREADY_REPLACED = "already_replaced"
    VERSION_LIMIT = "version_limit"
    NOT_A_DESTINATION = "not_destination"
    NO_ADDRESS = "no_address"
    FILES_FREED = "files_freed"
    KEEPS_FAILING = "keeps_failing"
    PAUSED = "paused"
    CANCELLED_BY_ADMIN = "admin_cancelled"
    NOT_ACCEPTED = "not_accepted"
    NOT_AT_PEER = "not_at_peer"
    SOURCE_INVALID = "source_invalid"
    SOURCE_DELETED = "source_deleted"
    VISITS_CHANGED = "visits_changed"

    def explain(self, **details: object) -> "Explanation":
        return Explanation(_SENTENCES[self].format(**details), self)


# A pending delivery with one of these will not leave by itself, so its study needs attention.
STALLED_REASONS = (Reason.NOT_A_DESTINATION, Reason.KEEPS_FAILING, Reason.PAUSED)
# A notice that was cancelled with one of these is not made again for that destination.
NOT_TO_BE_REPEATED = (Reason.CANCELLED_BY_ADMIN, Reason.NOT_ACCEPTED, Reason.NOT_AT_PEER)


class Explanation(NamedTuple):
    sentence: str
    reason: Reason


# A result's sentence may be printed on a withdrawal page, so it names no finding and no patient.
_SENTENCES = {
    Reason.PATIENT_CHANGED: "The patient's details changed after the result was made.",
    Reason.TAGS_CORRECTED: "An image that the result used was sent again with corrected tags.",
    Reason.IMAGES_MOVED: "Images that the result used were moved to another study.",
    Reason.IMAGES_REJECTED: "Images that the result used were rejected in the PACS.",
    Reason.RERUN: "An administrator asked for a new version from the same images.",
    Reason.REJECTED_BY_PEER: "The result was rejected in a PACS {why}.",
    Reason.NOT_CONFIRMED: "A later analysis of the study did not give this result again.",
    Reason.REPLACED: "Version {version} replaces it.",
    Reason.RETRACTED: "An administrator retracted the result {why}.",
    Reason.IMAGES_RETRACTED: "An earlier result from these images was retracted.",
    Reason.FULLER_VERSION: "Version {version}, by {analyzer}, is more complete.",
    Reason.ALREADY_REPLACED: "These images gave an earlier version, which has been replaced.",
    Reason.VERSION_LIMIT: "The study has changed so often that the limit on replacements is reached.",
    Reason.NOT_A_DESTINATION: "{peer} is no longer a destination. Put it back under send_to to send these.",
    Reason.NO_ADDRESS: "{peer} has an earlier result, but the config no longer says how to call it.",
    Reason.FILES_FREED: "It was still held back when retention freed its file.",
    Reason.KEEPS_FAILING: "Sending to {peer} keeps failing. {why}",
    Reason.PAUSED: "Delivery is paused, because the node was restored from a backup.",
    Reason.CANCELLED_BY_ADMIN: "An administrator cancelled it.",
    Reason.NOT_ACCEPTED: "{why} The withdrawal page tells its readers instead.",
    Reason.NOT_AT_PEER: "The peer no longer has the study under the former patient.",
    Reason.SOURCE_INVALID: "A result that the comparison used is no longer valid, or is in doubt.",
    Reason.SOURCE_DELETED: "A study that the comparison used was deleted from the node.",
    Reason.VISITS_CHANGED: "The CT results that this study can be compared with have changed.",
}


class StudyState(StrEnum):
    """A summary of a study's job, results and deliveries. `node.ledger.study_state` derives it from them."""

    SETTLING = "settling"
    QUEUED = "queued"
    ANALYSING = "analysing"
    SENDING = "sending"
    STALLED = "stalled"  # it is still being sent, but will not arrive until an administrator acts
    HELD = "held"
    PARKED = "parked"
    DONE = "done"
    DECLINED = "declined"
    FLAGGED = "flagged"
    WITHDRAWN = "withdrawn"
    RETRACTED = "retracted"
    FAILED = "failed"
    BLOCKED = "blocked"
    IGNORED = "ignored"

    @property
    def is_final(self) -> bool:
        """Nothing more will happen without new images or a command."""
        in_progress = (self.SETTLING, self.QUEUED, self.ANALYSING, self.SENDING, self.STALLED, self.FLAGGED)
        return self not in in_progress

    @property
    def needs_attention(self) -> bool:
        """Only an administrator can move the study on."""
        return self in (self.FAILED, self.PARKED, self.STALLED, self.BLOCKED, self.HELD)


class JobClass(StrEnum):
    """The jobs that a machine's workers claim."""

    ALL = "all"
    CT = "ct"  # and any other job that is not quick
    RADIOGRAPHS = "radiographs"  # and any other quick job
