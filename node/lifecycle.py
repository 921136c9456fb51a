"""The states of a job, a delivery, its commitment and a fetch, as the ledger stores them."""

from enum import StrEnum


class JobState(StrEnum):
    SETTLING = "settling"
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


class DeliveryState(StrEnum):
    HELD = "held"
    HELD_BACK = "held back"  # a research score that the config did not allow
    PENDING = "pending"
    SENT = "sent"
    PARKED = "parked"
    CANCELLED = "cancelled"


class CommitmentState(StrEnum):
    AWAITED = "awaited"
    COMMITTED = "committed"
    UNCONFIRMED = "unconfirmed"


class FetchState(StrEnum):
    WANTED = "wanted"
    RETRIEVING = "retrieving"
    RETRIEVED = "retrieved"
    FAILED = "failed"


WAITING_JOB_STATES = (JobState.SETTLING, JobState.QUEUED)
LIVE_JOB_STATES = (*WAITING_JOB_STATES, JobState.RUNNING)
ENDED_DELIVERY_STATES = (DeliveryState.SENT, DeliveryState.CANCELLED)


class ResultState(StrEnum):
    CURRENT = "current"
    FLAGGED = "flagged"  # offered to a destination, but no longer true of the study
    REPLACED = "replaced"  # its successor has been offered
    WITHDRAWN = "withdrawn"  # a page that says so has been offered, so only a new version can follow
    RETRACTED = "retracted"  # by an administrator: its images give no result until a rerun
    CANCELLED = "cancelled"  # overtaken before it left the node
    WITHHELD = "withheld"  # never rendered; its note says why

    @property
    def is_taken_back(self) -> bool:
        return self in (ResultState.WITHDRAWN, ResultState.RETRACTED)


# MERGED: The states of a study. Cheap to import: the command line offers them as choices.


class StudyState(StrEnum):
    SETTLING = "settling"
    QUEUED = "queued"
    ANALYSING = "analysing"
    SENDING = "sending"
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
        return self not in (self.SETTLING, self.QUEUED, self.ANALYSING, self.SENDING, self.FLAGGED)

    @property
    def needs_attention(self) -> bool:
        """Only an administrator can move it on."""
        return self in (self.FAILED, self.PARKED, self.BLOCKED, self.HELD)


# MERGED: What a machine takes. Cheap to import: the command line offers it as choices.


class JobClass(StrEnum):
    """The work that a machine is given."""

    ALL = "all"
    CT = "ct"
    RADIOGRAPHS = "radiographs"  # and any other study with no CT
