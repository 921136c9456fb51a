"""Pages and overlay slices as RGB Secondary Capture images (PS3.3 A.8.1)."""

from collections.abc import Iterable, Iterator

from PIL.Image import Image
from pydicom.uid import SecondaryCaptureImageStorage

from sr_templates.encoding import Attributes, code_sequence
from sr_templates.objects import codes
from sr_templates.objects.series import Series, frame_reference
from sr_templates.pages.ct_images import axial_overlays
from sr_templates.report import FindingsReport, ScoreReport
from sr_templates.types import OVERLAY_NAME_PREFIX, RenderedObject

_PAGE_ATTRIBUTES: Attributes = {"BurnedInAnnotation": "YES", "PatientOrientation": None}


def page_captures(series: Series, pages: Iterable[Image]) -> Iterator[RenderedObject]:
    for number, page in enumerate(pages, 1):
        yield _capture(series, f"page-{number}", page, {**_PAGE_ATTRIBUTES, "InstanceNumber": number})


def grad_cam_capture(series: Series, report: ScoreReport, page: Image) -> RenderedObject:
    attributes = {**_PAGE_ATTRIBUTES, "DerivationCodeSequence": code_sequence(codes.GRAD_CAM)}
    return _capture(series, f"{report.score.task}-grad-cam", page, attributes)


def overlay_captures(series: Series, report: FindingsReport) -> Iterator[RenderedObject]:
    """Each slice has the Image Plane module, so that a viewer can scroll it in step with the CT."""
    volume = report.findings.reference
    _, along_y, along_x = volume.grid.axes_lps
    for number, overlay in enumerate(axial_overlays(report), 1):
        frame = volume.source.frames[overlay.z]
        attributes: Attributes = {
            **report.frame_of_reference,
            "InstanceNumber": number,
            "BurnedInAnnotation": "NO",  # its text does not identify the patient
            "PatientOrientation": ("L", "P"),
            "ImageOrientationPatient": tuple(map(float, along_x + along_y)),
            "ImagePositionPatient": overlay.position_lps_mm,
            "PixelSpacing": (overlay.pixel_mm, overlay.pixel_mm),
            "SliceThickness": float(volume.grid.spacing_zyx_mm[0]),
            **({"SourceImageSequence": [frame_reference(frame)]} if frame else {}),
        }
        yield _capture(series, f"{OVERLAY_NAME_PREFIX}{number:03}", overlay.image, attributes)


def _capture(series: Series, name: str, image: Image, own_attributes: Attributes) -> RenderedObject:
    attributes: Attributes = {
        **series.image_attributes(),
        **own_attributes,
        "ImageType": ("DERIVED", "SECONDARY"),
        "ConversionType": "WSD",
        "Rows": image.height,
        "Columns": image.width,
        "SamplesPerPixel": 3,
        "PhotometricInterpretation": "RGB",
        "PlanarConfiguration": 0,
        "BitsAllocated": 8,
        "BitsStored": 8,
        "HighBit": 7,
    }
    return series.instance(name, SecondaryCaptureImageStorage, attributes, [image.tobytes()])
