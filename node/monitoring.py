"""The service's log, which contains no patient name or ID, and its Prometheus counters.

The other metrics are read from the ledger, by `node.web.monitoring`.
"""

import logging
import warnings

from prometheus_client import Counter, Histogram


def log_to_stderr(level: int) -> None:
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("alembic").setLevel(logging.WARNING)
    # Warnings from these libraries quote the values of attributes, which may identify a patient.
    warnings.simplefilter("ignore")
    for library in ("pydicom", "pynetdicom", "highdicom", "python_multipart"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    logging.getLogger("apprise").setLevel(logging.CRITICAL)  # its errors quote URLs, which hold passwords
    # At lower levels these log URLs, and the query of a search names a patient.
    for library in ("httpx", "httpx2", "httpcore", "uvicorn"):
        logging.getLogger(library).setLevel(logging.ERROR)


RECEIVED = Counter("parenchyma_objects_received", "Objects that were acknowledged.")
REFUSED = Counter("parenchyma_objects_refused", "Objects that were not stored.")
REJECTED = Counter("parenchyma_callers_rejected", "Associations and web requests that were rejected.")
ANALYSIS_SECONDS = Histogram(
    "parenchyma_analysis_seconds",
    "Time that a worker spent on one study.",
    buckets=(0.5, 1, 2, 5, 10, 20, 40, 80, 160, 320, 640),
)
