"""Tiny CT series, and two analyzers that take no time over them."""

import os
import signal
import time
from copy import deepcopy
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import (
    ExplicitVRLittleEndian,
    KeyObjectSelectionDocumentStorage,
    SecondaryCaptureImageStorage,
    generate_uid,
)

from analyzers.ct import measures, segments
from analyzers.dicom.facts import read_study_facts
from analyzers.dicom.passes import MIN_SLICES
from analyzers.dicom.stacks import find_stacks, is_axial_ct, read_volume
from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.phantom.files import CT_ATTRIBUTES
from analyzers.results import (
    Attention2d,
    Code,
    Evidence,
    Findings,
    Histogram,
    HistogramAxis,
    LabelMap,
    Region,
    Result,
    Score,
    Status,
    Verdict,
)
from analyzers.signature import chest_signature
from analyzers.visits import HISTOGRAM_HU, ImageReference, Visit

SLICES = MIN_SLICES + 1
PATIENT = {"PatientName": "Müller^Zoë", "PatientID": "SECRET-4711"}
VISIT = "Visit"  # a result has a visit only if its first series has this description


def make_series(study_uid, number=2, *, hu=-900, slices=SLICES, size=16, **attributes):
    series_uid, images = generate_uid(), []
    for index in range(slices):
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        pixels = np.full((size, size), hu, "<i2")
        pixels[0], pixels[-1] = -1000, 40
        image.update(CT_ATTRIBUTES | PATIENT)
        image.update(
            {
                "StudyInstanceUID": study_uid,
                "FrameOfReferenceUID": f"{study_uid[:60]}1",
                "StudyDate": "20240102",
                "StudyTime": "030405",
                "SeriesInstanceUID": series_uid,
                "SeriesNumber": number,
                "SOPInstanceUID": generate_uid(),
                "InstanceNumber": index + 1,
                "Rows": size,
                "Columns": size,
                "SliceThickness": 1,
                "PixelSpacing": [1, 1],
                "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
                "ImagePositionPatient": [0, 0, index],
                "PixelData": pixels.tobytes(),
            }
            | attributes
        )
        images.append(image)
    return images


def make_pair(study_uid, **attributes):
    return make_series(study_uid, 2, **attributes) + make_series(study_uid, 3, hu=-700, **attributes)


def dose_screen(study_uid, **attributes):
    kind = {"SOPClassUID": SecondaryCaptureImageStorage, "Modality": "OT", "SeriesDescription": "Dose"}
    return make_series(study_uid, 99, slices=1, **(kind | attributes))[0]


def with_noise(images, seed):
    """The node knows a scan by its pixels only if they have many grey levels, as a real scan's do."""
    random = np.random.default_rng(seed)
    for image in images:
        pixels = np.frombuffer(image.PixelData, "<i2")
        image.PixelData = (pixels + random.integers(-40, 40, pixels.size, "<i2")).tobytes()
    return images


def rejection_note(images, code="113037"):
    """Return a PACS's rejection note for some objects of one study."""

    def item(**attributes):
        (dataset := Dataset()).update(attributes)
        return dataset

    def reference(image):
        named = item(ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID)
        return item(SeriesInstanceUID=image.SeriesInstanceUID, ReferencedSOPSequence=[named])

    study_uid = images[0].StudyInstanceUID
    note = item(
        SOPClassUID=KeyObjectSelectionDocumentStorage,
        SOPInstanceUID=generate_uid(),
        SeriesInstanceUID=generate_uid(),
        StudyInstanceUID=study_uid,
        Modality="KO",
        PatientID=images[0].PatientID,
        ConceptNameCodeSequence=[item(CodeValue=code, CodingSchemeDesignator="DCM", CodeMeaning="Rejected")],
        CurrentRequestedProcedureEvidenceSequence=[
            item(StudyInstanceUID=study_uid, ReferencedSeriesSequence=list(map(reference, images)))
        ],
    )
    note.file_meta = FileMetaDataset(item(TransferSyntaxUID=ExplicitVRLittleEndian))
    return note


def changed(images, **attributes):
    copies = deepcopy(images)
    for image in copies:
        image.update(attributes)
    return copies


def as_bytes(image):
    file = BytesIO()
    image.save_as(file, enforce_file_format=True)
    return file.getvalue()


class TinyPair:
    """Measures the first two stacks. A SeriesDescription can tell it to misbehave."""

    name, version, fallback_for, series_needed = "tiny_pair", "1", None, 2
    takes, gives = "two tiny series", "their mean density"

    def accepts(self, instance):
        return is_axial_ct(instance)

    def run(self, case):
        stacks, passed_over = find_stacks(case.study)
        if not stacks:
            raise NotApplicableError("There is no CT volume.")
        _follow_directive(stacks[0].description)
        chosen, spare = stacks[: self.series_needed], stacks[self.series_needed :]
        if len(chosen) < self.series_needed:
            raise UnfitInputError("There is only one series.")
        if defect := next(filter(None, (stack.defect for stack in chosen)), None):
            raise UnfitInputError(defect)
        inputs = dict(zip(("inspiration", "expiration"), (stack.source for stack in chosen), strict=False))
        passed_over |= {stack.source.uid: "It is one too many." for stack in spare}
        findings = _findings(read_volume(chosen[0]))
        warnings = (f"Made in process {os.getpid()}.",)
        return [
            Result(
                self.name,
                "1",
                Status.DONE,
                findings,
                inputs=inputs,
                passed_over=passed_over,
                warnings=warnings,
                visit=_visit(case.study, findings) if chosen[0].description == VISIT else None,
            )
        ]


class TinySingle(TinyPair):
    name, fallback_for, series_needed = "tiny_single", "tiny_pair", 1
    takes, gives = "one tiny series", "its mean density"


class TinyScored(TinyPair):
    """Adds a research score and a validated one to the measurements."""

    def run(self, case):
        (result,) = super().run(case)
        return [replace(result, scores=_scores())]


class TinyScoreAlone(TinyPair):
    def run(self, case):
        (result,) = super().run(case)
        return [replace(result, findings=None, scores=_scores()[:1])]


ANALYZERS = (TinyPair(), TinySingle())


def _follow_directive(directive):
    if directive == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if directive == "raise" and "TINY_IS_MENDED" not in os.environ:
        raise ZeroDivisionError("on purpose")
    if directive == "hang" and "TINY_IS_MENDED" not in os.environ:
        Path(os.environ["TINY_PID_FILE"]).write_text(str(os.getpid()))
        time.sleep(600)


def _scores():
    attention = Attention2d(np.zeros((8, 8), np.float32), np.zeros((2, 2), np.float32))
    research = Score(
        "tiny", "Tiny score", 0.625, "trial", "ab" * 32, Evidence.RESEARCH, "Made up.", attention
    )
    verdict = Verdict(Code("13645005", "SCT", "Chronic obstructive lung disease"), True, 0.5, 90, 80)
    changes = {"task": "other", "title": "Other score", "model": "proven", "verdict": verdict}
    return research, replace(research, evidence=Evidence.VALIDATED, **changes)


def _findings(volume):
    lungs = segments.LUNGS[0]
    labels = np.zeros(volume.hu.shape, np.uint8)
    labels[1:3, 2:-2, 2:-2] = 1
    region = Region(lungs, (1, 4, 4), {measures.MEAN_DENSITY: float(volume.hu[labels == 1].mean())})
    counts, edges = np.histogram(volume.hu, 10, (-1000, -500))
    histogram = Histogram("Density", (HistogramAxis("HU", edges.astype(np.float32), -950),), counts)
    label_map = LabelMap("lungs", "Lungs", labels, (lungs,))
    return Findings("Tiny", "A tiny result.", volume, (region,), (label_map,), histogram)


def _visit(study, findings):
    facts, patient, source = read_study_facts(study), study.patient, findings.reference.source
    (hu,) = findings.regions[0].values.values()
    pct = 100 / (1 + np.exp((hu - HISTOGRAM_HU) / 20))
    figures = {
        "inspiratory_volume_l": 5.0,
        "mean_hu": hu,
        "haa_pct": 2.0,
        "laa950_pct": float(np.interp(-950, HISTOGRAM_HU, pct)),
        "perc15_hu": float(np.interp(15, pct, HISTOGRAM_HU)),
    }
    return Visit(
        *(study.uid, facts.study_date, facts.study_time),
        *(patient.id, patient.issuer, patient.birth_date, patient.sex),
        signature=chest_signature(np.ones((20, 8, 8), np.uint8), 10.0),
        figures={"whole_lung": figures},
        series_uid=source.uid,
        image=ImageReference(source.frames[0].sop_class_uid, source.frames[0].sop_instance_uid, None, 8.0),
        acquisition="1 mm",
        thickness_mm=1.0,
        cumulative_pct=tuple(pct.tolist()),
        thresholds_hu=(-950,),
    )


def installed(folder):
    """Return an environment in which these are the only analyzers: this distribution hides the real one."""
    info = Path(folder, "site", "parenchyma-0.1.0.dist-info")
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: parenchyma\nVersion: 0.1.0\n")
    entries = "[parenchyma.analyzers]\ntiny_pair = tiny:TinyPair\ntiny_single = tiny:TinySingle\n"
    (info / "entry_points.txt").write_text(entries)
    path = os.pathsep.join([str(info.parent), str(Path(__file__).parent)])
    return {"PYTHONPATH": path, "TINY_PID_FILE": str(Path(folder, "worker.pid"))}
