"""Records the images of several senders in one transaction, so that they share its sync to disk."""

import logging
import threading
from dataclasses import dataclass

from node.ledger import fast_path
from node.ledger.images import ReceivedImage
from node.site import Site

log = logging.getLogger(__name__)


@dataclass
class _Request:
    image: ReceivedImage
    is_recorded: bool | None = None  # None until its transaction has ended


class GroupCommit:
    """There is no timer and no thread. A sender that finds no commit in progress commits for all who wait."""

    def __init__(self, site: Site) -> None:
        self._site, self._changed = site, threading.Condition()
        self._waiting: list[_Request] = []
        self._is_committing = False

    def record(self, image: ReceivedImage) -> bool:
        """Return True once the image's row is on disk, or False if it needs a transaction of its own."""
        with self._changed:
            self._waiting.append(own := _Request(image))
            self._changed.wait_for(lambda: own.is_recorded is not None or not self._is_committing)
            if own.is_recorded is not None:
                return own.is_recorded
            group, self._waiting, self._is_committing = self._waiting, [], True
        outcomes = [False] * len(group)
        try:
            with self._site.ledger.write() as ledger:
                written = fast_path.record(
                    ledger, [r.image for r in group], self._site.config.max_wait_seconds
                )
            outcomes = written  # only now are they on disk
        except Exception as error:
            if len(group) == 1:
                raise
            log.warning("A shared commit failed (%s), so each image is recorded alone.", type(error).__name__)
        finally:
            with self._changed:
                for request, outcome in zip(group, outcomes, strict=True):
                    request.is_recorded = outcome
                self._is_committing = False
                self._changed.notify_all()
        return bool(own.is_recorded)
