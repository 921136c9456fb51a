"""The service's log, which holds no patient name or ID."""

import logging
import warnings

from prometheus_client import Counter, Histogram


def log_to_stderr(level: int) -> None:
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("alembic").setLevel(logging.WARNING)
    # These quote the values of attributes that they dislike. The node reports what matters in its own words.
    warnings.simplefilter("ignore")
    for library in ("pydicom", "pynetdicom", "highdicom", "python_multipart"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    # Below this level these log URLs, and a search's query names a patient.
    for library in ("httpx", "httpcore", "uvicorn"):
        logging.getLogger(library).setLevel(logging.ERROR)


# MERGED: What this process counts for Prometheus as it happens. The rest of /metrics is read from the ledger.


RECEIVED = Counter("parenchyma_objects_received", "Objects that were acknowledged.")
REFUSED = Counter("parenchyma_objects_refused", "Objects that were not stored.")
REJECTED = Counter("parenchyma_callers_rejected", "Associations and web requests that were not let in.")
ANALYSIS_SECONDS = Histogram(
    "parenchyma_analysis_seconds",
    "Time that a worker spent on one study.",
    buckets=(0.5, 1, 2, 5, 10, 20, 40, 80, 160, 320, 640),
)
