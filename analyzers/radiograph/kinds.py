"""Which files may be radiographs, from what the listener knows of them."""

from pydicom import uid

from analyzers.dicom.instances import Instance

_RADIOGRAPH_CLASSES = (
    uid.ComputedRadiographyImageStorage,
    uid.DigitalXRayImageStorageForPresentation,
    uid.DigitalXRayImageStorageForProcessing,
)
_CAPTURE_CLASSES = (
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
)
_RADIOGRAPHY = ("CR", "DX", "DR", "RG")
_UNSTATED = ("", "OT", "SC")  # as film scanners and importers write


def says_radiograph(instance: Instance) -> bool:
    is_captured = instance.sop_class_uid in _CAPTURE_CLASSES and instance.modality in _RADIOGRAPHY
    return is_captured or instance.sop_class_uid in _RADIOGRAPH_CLASSES


def may_be_radiograph(instance: Instance) -> bool:
    is_unstated = instance.sop_class_uid in _CAPTURE_CLASSES and instance.modality in _UNSTATED
    return not instance.is_own_result and (is_unstated or says_radiograph(instance))
