"""Pages, Grad-CAM and axial overlays as RGB Secondary Capture images (PS3.3 A.8.1)."""

from collections.abc import Iterable, Iterator

from PIL.Image import Image
from pydicom.uid import SecondaryCaptureImageStorage

from sr_templates.encoding import Attributes, coded
from sr_templates.objects import codes
from sr_templates.objects.series import Publication, Series, frame_reference
from sr_templates.pages.ct_images import axial_overlays
from sr_templates.report import FindingsReport, ScoreReport
from sr_templates.types import OVERLAY_NAME_PREFIX, RenderedObject

_PAGE: Attributes = {"BurnedInAnnotation": "YES", "PatientOrientation": None}


def page_captures(series: Series[Publication], pages: Iterable[Image]) -> Iterator[RenderedObject]:
    for number, page in enumerate(pages, 1):
        yield _capture(series, f"page-{number}", page, {**_PAGE, "InstanceNumber": number})


def grad_cam_capture(series: Series[ScoreReport], page: Image) -> RenderedObject:
    attributes = {**_PAGE, "DerivationCodeSequence": coded(codes.GRAD_CAM)}
    return _capture(series, f"{series.report.score.task}-grad-cam", page, attributes)


def axial_captures(series: Series[FindingsReport]) -> Iterator[RenderedObject]:
    """The Image Plane module lets a viewer scroll these in step with the CT."""
    volume = series.report.findings.reference
    _, along_y, along_x = volume.grid.axes_lps
    for number, overlay in enumerate(axial_overlays(series.report), 1):
        frame = volume.source.frames[overlay.z]
        attributes: Attributes = {
            **series.report.frame_of_reference,
            "InstanceNumber": number,
            "BurnedInAnnotation": "NO",  # nothing that identifies the patient
            "PatientOrientation": ("L", "P"),
            "ImageOrientationPatient": tuple(map(float, along_x + along_y)),
            "ImagePositionPatient": overlay.position_lps_mm,
            "PixelSpacing": (overlay.pixel_mm, overlay.pixel_mm),
            "SliceThickness": float(volume.grid.spacing_zyx_mm[0]),
            **({"SourceImageSequence": [frame_reference(frame)]} if frame else {}),
        }
        yield _capture(series, f"{OVERLAY_NAME_PREFIX}{number:03}", overlay.image, attributes)


def _capture(
    series: Series[Publication], name: str, image: Image, own_attributes: Attributes
) -> RenderedObject:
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
