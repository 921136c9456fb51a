"""Why input gets no numbers. Messages are for a radiographer, and hold no patient details."""


class UnfitInputError(Exception):
    """The input is an analyzer's kind, but would give wrong numbers: the result is declined."""


class NotApplicableError(Exception):
    """The study holds nothing for an analyzer, as with a head CT: there is no result."""
