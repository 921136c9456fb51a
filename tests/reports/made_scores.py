"""Scores with known heat, made without a network."""

from dataclasses import replace

import numpy as np
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import DigitalXRayImageStorageForPresentation, ExplicitVRLittleEndian, generate_uid

from analyzers.geometry import Frame, Source
from analyzers.models.tasks import TASKS
from analyzers.results import Attention2d, Evidence, Result, Score, Status, Verdict, VoxelMap

CHECKSUM = "0123456789abcdef" * 4
BASIS = "Trained on 200 simulated chests."


def score(task, attention, value=0.83, **changes):
    known = TASKS[task]
    made = Score(
        task, known.title, value, "trial-1", CHECKSUM, Evidence.RESEARCH, BASIS, attention, known.caveats
    )
    return replace(made, **changes)


def validated(score, cutoff=0.4):
    verdict = Verdict(TASKS[score.task].finding, score.value >= cutoff, cutoff, 91.25, 84.0)
    return replace(score, evidence=Evidence.VALIDATED, verdict=verdict)


def heat_around(grid, centre_lps_mm, radius_mm, spacing_mm):
    """A ball of heat on a grid of its own, which is 1 at its centre."""
    coarse = grid.with_spacing(spacing_mm)
    points_mm = coarse.to_lps_mm(np.moveaxis(np.indices(coarse.shape_zyx), 0, -1))
    distance = np.linalg.norm(points_mm - centre_lps_mm, axis=-1) / radius_mm
    return VoxelMap(np.exp(-(distance**2)).astype(np.float32), coarse)


def with_scores(result, *tasks):
    grid = result.findings.reference.grid
    heat = heat_around(grid, grid.to_lps_mm((9, 8, 20)), 4, 2)
    return replace(result, scores=tuple(score(task, heat) for task in tasks))


def radiograph_result(folder, **dicom_attributes):
    """A grey picture of 60 rows and 80 columns, with heat in its top right quarter."""
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    uids = {f"{level}InstanceUID": generate_uid() for level in ("Study", "Series", "SOP")}
    kind = {
        "SOPClassUID": DigitalXRayImageStorageForPresentation,
        "Modality": "DX",
        "Rows": 60,
        "Columns": 80,
    }
    patient = {"PatientName": "Doe^Jane", "PatientID": "P1", "StudyDate": "20240102", "StudyTime": "030405"}
    image.update(uids | kind | patient | dicom_attributes)
    image.save_as(folder / "source.dcm", enforce_file_format=True)
    frame = Frame(folder / "source.dcm", image.SOPClassUID, image.SOPInstanceUID, None, (0, 0, 0))
    heat = np.zeros((30, 40), np.float32)
    heat[5:10, 25:35] = 1
    attention = Attention2d(np.full((60, 80), 0.3, np.float32), heat)
    inputs = {"radiograph": Source(image.SeriesInstanceUID, 'series 1 "Chest"', "PA", (frame,))}
    return Result("cf_ild", "1", Status.DONE, scores=(score("cf_ild", attention),), inputs=inputs)
