"""The node's errors. Their messages are for an administrator, and contain no patient details or secrets."""


class ConfigError(Exception):
    """The config file is missing or wrong."""


class StartError(Exception):
    """The port, the data directory or the ledger cannot be used."""


class RefusedError(Exception):
    """An object was not stored."""


class NoSpaceError(RefusedError):
    """The disk is down to its reserve, or the object is over the size limit."""


class UnreadableObjectError(RefusedError):
    """The bytes are not a whole DICOM object."""


class InvalidUidError(RefusedError):
    """A UID holds characters that no UID may."""


class WrongStudyError(RefusedError):
    """The object belongs to another study than the one that the request named."""


class LeaseLostError(Exception):
    """The job was cancelled or given to another worker."""


class UnreachableError(Exception):
    """A destination is down, does not answer, or rejects this node."""


class PeerRejectionError(UnreachableError):
    """Waiting will not help: the settings of this node or of the peer must change."""


class UnknownStudyError(Exception):
    """No study, or more than one, has the given UID or accession number."""
