"""Studies that wait for a person's decision, for the tests of the console and of the commands."""

import numpy as np
from pydicom.uid import generate_uid

from node.delivery.notice_worker import NoticeWorker
from node.intake.receiving import Origin
from node.ledger import admin_actions, reports
from tests.node import tiny
from tests.peers import LOOPBACK

OTHER = {"PatientID": "OTHER", "PatientName": "Other^Otto"}
PEERS = {
    "pacs": {"ae_title": "PACS", "host": LOOPBACK, "port": 1},
    "archive": {"ae_title": "ARCHIVE", "host": LOOPBACK, "port": 1},
    "scanner": {"ae_title": "SCANNER", "host": LOOPBACK},
}


def analysed(bench):
    bench.analyse(tiny.make_pair(uid := generate_uid()))
    return uid


def with_two_patients(bench):
    """Return a study of four images, and one more that names another patient."""
    uid = generate_uid()
    bench.receive([*tiny.make_series(uid, slices=4), tiny.dose_screen(uid, **OTHER)])
    return uid


def copied(bench):
    """Return a study whose result was sent, and a later study of another patient with the same pixels."""
    uids = generate_uid(), generate_uid()
    for uid, patient in zip(uids, ({}, OTHER), strict=True):
        images = tiny.make_pair(uid, **patient)
        for index, image in enumerate(images):
            noise = np.random.default_rng(index).integers(-40, 40, image.pixel_array.shape)
            image.PixelData = (image.pixel_array + noise).astype("<i2").tobytes()
        bench.analyse(images)
        bench.deliver()
    bench.analyse()  # a copy is analysed twice, so that its pages can warn of the first study's result
    return uids


def uploaded(bench):
    for image in tiny.make_pair(uid := generate_uid(), PatientBirthDate="19610203"):
        bench.intake.receive([tiny.as_bytes(image)], "admin", origin=Origin.UPLOAD)
    bench.analyse()
    return uid


def with_unsent_withdrawal(bench):
    uid = analysed(bench)
    bench.deliver()
    bench.do(lambda ledger: admin_actions.retract(ledger, reports.find(ledger, uid), "admin"))
    NoticeWorker(bench.site).review()
    return uid
