"""Results and scores like each analyzer's, built from known labels and heat maps without any analysis."""

from dataclasses import replace

import numpy as np
import torch
from pydicom import Dataset, dcmread
from pydicom.dataset import FileMetaDataset
from pydicom.uid import DigitalXRayImageStorageForPresentation, ExplicitVRLittleEndian, generate_uid

from analyzers.ct import measures, segments
from analyzers.ct.lobes import supported_lobes
from analyzers.ct.region_measures import with_lobar_differences
from analyzers.geometry import Frame, Grid, Source, Volume
from analyzers.lungs.fissures import Fissure, FoundLobes
from analyzers.models.tasks import TASKS
from analyzers.phantom.files import write_series
from analyzers.results import (
    Attention2d,
    DensityBand,
    Evidence,
    Findings,
    Histogram,
    HistogramAxis,
    LabelMap,
    Outline,
    Region,
    Result,
    Score,
    SecondScan,
    Status,
    Verdict,
    VoxelMap,
)
from analyzers.thresholds import STANDARD_THRESHOLDS
from sr_templates.types import Policy

EDGES_HU = np.arange(-1030, -499, 10, dtype=np.float32)
SINGLE_EDGES_HU = np.arange(-1030, -229, 10, dtype=np.float32)
PAGES_ONLY = Policy(dicom=False)
PARAMETERS = ("Emphysema threshold −950 HU on inspiration", "Air trapping threshold −856 HU on expiration")
DENSITY_HEADLINES = (measures.INSPIRATORY_VOLUME, measures.LAA950, measures.PERC15)
REGISTRATION_QUALITY = {measures.LUNG_OVERLAP: 0.981, measures.VESSEL_MATCH: 0.874, measures.FOLDING: 0.0}
CHECKSUM = "0123456789abcdef" * 4
BASIS = "Trained on 200 simulated chests."
ORIENTATIONS = [
    orientation for x in (1, -1) for y in (1, -1) for orientation in ((x, 0, 0, 0, y, 0), (0, y, 0, x, 0, 0))
]


def block_chest():
    """Return a volume, its lung labels and its PRM. Nothing is square or symmetric, so a flip shows."""
    sides = np.zeros((14, 21, 27), np.uint8)
    sides[2:12, 3:17, 2:12], sides[3:11, 5:19, 16:24] = 1, 2
    prm = np.random.default_rng(0).choice(np.uint8([1, 2, 3]), sides.shape, p=[0.6, 0.3, 0.1]) * (sides > 0)
    hu = np.int16([40, -840, -900, -980])[prm]
    return (
        Volume(hu, Grid(hu.shape, (2.5, 1.5, 1.25), (-20.0, -130.5, 40.0)), Source("ct.nii", "ct.nii")),
        sides,
        prm,
    )


def write_scan(volume, folder, **dicom_attributes):
    """Write a volume as a series, and return it as if read from there."""
    return _with_frames(volume, write_series(volume, folder, **dicom_attributes))


def _with_frames(volume, paths):
    images = [dcmread(path, stop_before_pixels=True) for path in paths]
    frames = tuple(
        Frame(
            path, image.SOPClassUID, image.SOPInstanceUID, None, tuple(map(float, image.ImagePositionPatient))
        )
        for path, image in zip(paths, images, strict=True)
    )
    first = images[0]
    label = f'series {first.SeriesNumber} "{first.SeriesDescription}"'
    acquisition = f"{volume.grid.spacing_zyx_mm[0]:g} mm, STANDARD"
    orientation = tuple(map(float, first.ImageOrientationPatient))
    return replace(volume, source=Source(first.SeriesInstanceUID, label, acquisition, frames, orientation))


def with_orientation(volume, orientation):
    """Give the volume the frames that a scanner with this orientation would have written."""
    _, height, width = volume.grid.shape_zyx
    along_x, along_y = orientation[0] + orientation[3], orientation[1] + orientation[4]
    corner_yx = (0 if along_y > 0 else height - 1, 0 if along_x > 0 else width - 1)
    frames = tuple(
        replace(frame, position_lps_mm=tuple(volume.grid.to_lps_mm((z, *corner_yx))))
        for z, frame in enumerate(volume.source.frames)
    )
    return replace(volume, source=replace(volume.source, frames=frames, image_orientation=orientation))


def prm_result(inspiration, expiration_source, sides, prm, lobes=False):
    def values(mask):
        counts = np.bincount(prm[mask], minlength=5)[1:]
        density = _density(inspiration, mask)
        return {
            **dict(zip(measures.PRM_SHARES, 100 * counts / max(counts.sum(), 1), strict=True)),
            measures.PARENCHYMAL_DISEASE: 100 * np.mean(inspiration.hu[mask] > -810),
            **density,
            measures.LAA856: 100 * np.mean(prm[mask] > 1),
            measures.DENSITY_RATIO: 0.87,
            measures.EXPIRATORY_VOLUME: 0.67 * density[measures.INSPIRATORY_VOLUME],
            measures.COLLAPSE: 33.0,
            measures.EXCLUDED: 100 * (1 - counts.sum() / mask.sum()),
            measures.JACOBIAN: 1.5,
        }

    maps = (
        LabelMap("prm", "Parametric response map", prm, segments.prm_classes(STANDARD_THRESHOLDS)),
        *_anatomy(sides, lobes),
    )
    inspiratory_hu = inspiration.hu[prm > 0]
    expiratory_hu = inspiratory_hu + np.int16([0, 130, 15, 20, 150])[prm[prm > 0]]
    counts = np.histogram2d(inspiratory_hu, expiratory_hu, (EDGES_HU, EDGES_HU))[0].astype(np.int64)
    axes = (HistogramAxis("Inspiration", EDGES_HU, -950), HistogramAxis("Expiration", EDGES_HU, -856))
    findings = Findings(
        "Parametric response map",
        "Parametric response mapping shows functional small airways disease and emphysema (≤ −950 HU).",
        inspiration,
        tuple(with_lobar_differences(_regions(maps[1:], values), -950)),
        maps,
        Histogram("Joint density", axes, counts),
        quality=REGISTRATION_QUALITY | (_lobes(maps[1].labels, lobes).quality if lobes else {}),
        parameters=PARAMETERS,
        second_scan=SecondScan("Expiration", replace(inspiration, source=expiration_source), sides),
    )
    inputs = {"inspiration": inspiration.source, "expiration": expiration_source}
    return Result("copd_prm", "1", Status.DONE, findings, inputs=inputs)


def density_result(inspiration, sides):
    def values(mask):
        density = _density(inspiration, mask).items()
        return {replace(measure, headline=measure in DENSITY_HEADLINES): value for measure, value in density}

    hu = inspiration.hu
    classes = (sides > 0) * np.select([hu <= -950, (hu >= -600) & (hu <= -250)], [2, 3], 1).astype(np.uint8)
    maps = (
        LabelMap("density", "Low attenuation", classes, segments.density_classes(STANDARD_THRESHOLDS)),
        *_anatomy(sides, False),
    )
    bands = (
        DensityBand(-1030, -950, segments.LOW_ATTENUATION_RGB),
        DensityBand(-600, -250, segments.HIGH_ATTENUATION_RGB),
    )
    axis = HistogramAxis("Inspiration", SINGLE_EDGES_HU, -950, bands)
    histogram = Histogram("Lung density", (axis,), np.histogram(hu[sides > 0], SINGLE_EDGES_HU)[0])
    summary = "Lung densitometry shows low attenuation areas."
    findings = Findings(
        "Lung density",
        summary,
        inspiration,
        _regions(maps[1:], values),
        maps,
        histogram,
        parameters=PARAMETERS[:1],
    )
    return Result("lung_density", "1", Status.DONE, findings, inputs={"inspiration": inspiration.source})


def volumes_result(scan, sides, lobes=False):
    def values(mask):
        return {measures.VOLUME: mask.sum() * scan.grid.voxel_ml / 1000}

    lungs, *others = _anatomy(sides, lobes)
    maps = (replace(lungs, segments=segments.LUNGS), *others)
    summary = "Lung volume is given. Density is withheld, because the scan is enhanced."
    findings = Findings("Lung volumes", summary, scan, _regions(maps, values), maps)
    return Result("lung_volumes", "1", Status.DONE, findings, inputs={"scan": scan.source})


def with_spaced_slices(result, expiration, sides, matched_z):
    """Add an air-trapping sample to a density result. The expiration's slices are those at `matched_z`."""
    hu = expiration.hu[list(matched_z)]
    spaced = replace(expiration, hu=hu, grid=replace(expiration.grid, shape_zyx=hu.shape))
    sample = {measures.SAMPLE_LAA856: 100.0, measures.SAMPLE_DENSITY_RATIO: 0.91}
    return with_findings(
        result,
        regions=tuple(replace(one, values={**one.values, **sample}) for one in result.findings.regions),
        second_scan=SecondScan("Expiration", spaced, sides[list(matched_z)], matched_z),
    )


def with_dense_lung(result):
    """Outline a block 5 mm wide and 9 mm deep, in the two lowest slices of the gap between the lungs."""
    labels = np.zeros_like(result.findings.label_maps[0].labels)
    labels[2:4, 8:14, 12:16] = 1
    dense = LabelMap(
        "dense_lung", "Dense lung", labels, segments.DENSE_LUNGS, Outline.CONTOUR, "An estimate."
    )
    return with_findings(result, label_maps=(*result.findings.label_maps, dense))


def with_findings(result, **changes):
    return replace(result, findings=replace(result.findings, **changes))


def _density(volume, mask):
    hu = volume.hu[mask]
    return {
        measures.INSPIRATORY_VOLUME: hu.size * volume.grid.voxel_ml / 1000,
        measures.LAA950: 100 * np.mean(hu <= -950),
        measures.LAA910: 100 * np.mean(hu <= -910),
        measures.PERC15: np.percentile(hu, 15),
        measures.MEAN_DENSITY: hu.mean(),
        measures.HAA: 100 * np.mean((hu >= -600) & (hu <= -250)),
    }


def _anatomy(sides, lobes):
    thirds = np.zeros_like(sides)
    for side in np.unique(sides[sides > 0]).tolist():
        from_apex = (sides == side).sum(axis=(1, 2))[::-1].cumsum()[::-1]
        third = np.minimum(3 * from_apex // from_apex[0], 2).astype(np.uint8)
        thirds += (sides == side) * (3 * side - 2 + third)[:, None, None]
    yield LabelMap("lungs", "Lungs", thirds, segments.LUNGS + segments.THIRDS)
    if lobes:
        yield _lobes(thirds, lobes).division.label_map


def _lobes(thirds, supported):
    """`supported` is a set of fissures, or True for all three."""
    supported = frozenset(Fissure if supported is True else supported)
    support = {fissure: 0.83 if fissure in supported else 0.12 for fissure in Fissure}
    labels = torch.from_numpy(np.uint8([0, 1, 2, 3, 4, 4, 5])[thirds])
    return supported_lobes(FoundLobes(labels, support, supported))


def _regions(label_maps, values):
    masks = ((one, np.isin(of.labels, one.labels)) for of in label_maps for one in of.segments)
    return tuple(
        Region(segment, tuple(map(int, np.unravel_index(mask.argmax(), mask.shape))), values(mask))
        for segment, mask in masks
        if mask.any()
    )


def score(task, attention, value=0.83, **changes):
    known = TASKS[task]
    sample = Score(
        task, known.title, value, "trial-1", CHECKSUM, Evidence.RESEARCH, BASIS, attention, known.caveats
    )
    return replace(sample, **changes)


def validated(score, cutoff=0.4):
    verdict = Verdict(TASKS[score.task].finding, score.value >= cutoff, cutoff, 91.25, 84.0)
    return replace(score, evidence=Evidence.VALIDATED, verdict=verdict)


def heat_ball(grid, centre_lps_mm, radius_mm, spacing_mm):
    """Return a Gaussian heat map with a peak of 1, on a grid of its own."""
    coarse = grid.with_spacing(spacing_mm)
    points_mm = coarse.to_lps_mm(np.moveaxis(np.indices(coarse.shape_zyx), 0, -1))
    distance = np.linalg.norm(points_mm - centre_lps_mm, axis=-1) / radius_mm
    return VoxelMap(np.exp(-(distance**2)).astype(np.float32), coarse)


def with_scores(result, *tasks):
    grid = result.findings.reference.grid
    heat = heat_ball(grid, grid.to_lps_mm((9, 8, 20)), 4, 2)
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
