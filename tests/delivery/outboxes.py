"""A bench with a result to send, and certificates to send it with."""

import json

import trustme
from sqlalchemy import select

from node.config import load_config
from node.ledger.tables import DeliveryRow, ObjectRow
from tests.node.bench import Bench
from tests.peers import LOOPBACK

STUDY = "2.25.1234567890"


def dimse(port, **settings):
    return {"ae_title": "PACS", "host": LOOPBACK, "port": port} | settings


def uids(datasets):
    return sorted(dataset.SOPInstanceUID for dataset in datasets)


class Outbox(Bench):
    def edited(self, **settings):
        self.config_file.write_text(json.dumps(json.loads(self.config_file.read_text()) | settings))
        return load_config(self.config_file)

    def reload(self, **settings):
        self.site.config = self.edited(**settings)

    def objects(self):
        with self.ledger.read() as ledger:
            return sorted(ledger.scalars(select(ObjectRow.sop_instance_uid)))

    def deliveries(self, column, destination="pacs"):
        """Return the values that a column of the outbox takes."""
        with self.ledger.read() as ledger:
            values = select(getattr(DeliveryRow, column)).where(DeliveryRow.destination == destination)
            return set(ledger.scalars(values))

    def timeline(self):
        return " ".join(event.message for event in self.report(STUDY).events)


class Certificates:
    """PEM files. `server` and `node` are signed by `authority`, and `stranger` by `other_authority`."""

    def __init__(self, folder):
        self._folder, ours, other = folder, trustme.CA(), trustme.CA()
        self.authority = self._write("authority", ours.cert_pem)
        self.other_authority = self._write("other_authority", other.cert_pem)
        self.server, self.node = self._issue(ours, "server", LOOPBACK), self._issue(ours, "node", "node.test")
        self.stranger = self._issue(other, "stranger", "node.test")

    def tls(self, **changes):
        return {"certificate": self.node, "trusted": self.authority} | changes

    def _issue(self, authority, name, host):
        return self._write(name, authority.issue_cert(host).private_key_and_cert_chain_pem)

    def _write(self, name, pem):
        pem.write_to_path(path := str(self._folder / f"{name}.pem"))
        return path
