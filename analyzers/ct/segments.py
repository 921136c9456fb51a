"""The labels of the CT analyzers' maps, with their codes and standard colours.

The `palette` setting can replace these colours, in `sr_templates.report`.
"""

from analyzers.ct import measures
from analyzers.results import PRIVATE_SCHEME, Code, Segment
from analyzers.thresholds import Thresholds

_ANATOMY = Code("91723000", "SCT", "Anatomical Structure")
_TISSUE = Code("85756007", "SCT", "Tissue")
_ALTERED = Code("49755003", "SCT", "Morphologically Abnormal Structure")
_LUNG = Code("39607008", "SCT", "Lung")
_RIGHT = Code("24028007", "SCT", "Right")
_LEFT = Code("7771000", "SCT", "Left")
_UPPER_ZONE = Code("281392002", "SCT", "Upper zone of lung")
_MIDDLE_ZONE = Code("281393007", "SCT", "Middle zone of lung")
_LOWER_ZONE = Code("281394001", "SCT", "Lower zone of lung")
UPPER_LOBE = Code("45653009", "SCT", "Upper lobe of lung")
MIDDLE_LOBE = Code("72481006", "SCT", "Middle lobe of right lung")
LOWER_LOBE = Code("90572001", "SCT", "Lower lobe of lung")

_GREEN, _YELLOW, _GREY, _BLUE = (58, 178, 108), (245, 208, 64), (150, 154, 162), (84, 140, 204)
_ORANGE = (255, 120, 20)
LOW_ATTENUATION_RGB, HIGH_ATTENUATION_RGB = (232, 68, 62), (214, 128, 238)
OTHER_LUNG, LOW_ATTENUATION, HIGH_ATTENUATION = 1, 2, 3  # the labels of the density map


def prm_classes(thresholds: Thresholds) -> tuple[Segment, ...]:
    both = (
        f"≤ −{-thresholds.emphysema_hu} HU on inspiration and ≤ −{-thresholds.trapping_hu} HU on expiration"
    )
    return (
        Segment(
            "normal", "Normal", (1,), _GREEN, _TISSUE, Code("PRM-1", PRIVATE_SCHEME, "PRM normal lung"),
            definition="No air trapping and no emphysema; may hold other disease", share=measures.NORMAL,
        ),
        Segment(
            "fsad", "fSAD", (2,), _YELLOW, _ALTERED, Code("76171001", "SCT", "Air-trapping"),
            definition="Functional small airways disease: air trapping alone", share=measures.FSAD,
        ),
        Segment(
            "emphysema", "Emphysema", (3,), LOW_ATTENUATION_RGB, _ALTERED,
            Code("PRM-3", PRIVATE_SCHEME, "PRM emphysematous lung"),
            definition=both, share=measures.EMPHYSEMA,
        ),
        Segment(
            "unclassified", "Unclassified", (4,), _GREY, _TISSUE,
            Code("PRM-4", PRIVATE_SCHEME, "PRM unclassified lung"),
            definition="Low density on inspiration only", share=measures.UNCLASSIFIED,
        ),
    )  # fmt: skip


def density_classes(thresholds: Thresholds) -> tuple[Segment, ...]:
    return (
        Segment(
            "denser_lung", "Other lung", (OTHER_LUNG,), _BLUE, _ANATOMY, _LUNG,
            definition="The rest of the lung; may hold other disease",
        ),
        Segment(
            "low_attenuation", "Low attenuation", (LOW_ATTENUATION,), LOW_ATTENUATION_RGB, _ALTERED,
            Code("LAA", PRIVATE_SCHEME, "Low attenuation lung"),
            definition=f"≤ −{-thresholds.emphysema_hu} HU",
            share=measures.low_attenuation(thresholds.emphysema_hu),
        ),
        Segment(
            "high_attenuation", "High attenuation", (HIGH_ATTENUATION,), HIGH_ATTENUATION_RGB, _ALTERED,
            Code("HAA-LUNG", PRIVATE_SCHEME, "High attenuation lung"),
            definition="−600 to −250 HU; includes the edges of vessels and pleura", share=measures.HAA,
        ),
    )  # fmt: skip


# LUNGS and THIRDS share one label map: 1 to 3 are the right lung's thirds from the apex, 4 to 6 the left's.
LUNGS = (
    Segment("whole_lung", "Both lungs", (1, 2, 3, 4, 5, 6), (197, 165, 145), _ANATOMY, _LUNG),
    Segment("right_lung", "Right lung", (1, 2, 3), (84, 140, 204), _ANATOMY, _LUNG, _RIGHT),
    Segment("left_lung", "Left lung", (4, 5, 6), (176, 122, 204), _ANATOMY, _LUNG, _LEFT),
)
THIRDS = (
    Segment("right_upper_third", "Right upper third", (1,), (140, 186, 232), _ANATOMY, _UPPER_ZONE, _RIGHT),
    Segment("right_middle_third", "Right middle third", (2,), (92, 148, 210), _ANATOMY, _MIDDLE_ZONE, _RIGHT),
    Segment("right_lower_third", "Right lower third", (3,), (54, 108, 172), _ANATOMY, _LOWER_ZONE, _RIGHT),
    Segment("left_upper_third", "Left upper third", (4,), (210, 168, 232), _ANATOMY, _UPPER_ZONE, _LEFT),
    Segment("left_middle_third", "Left middle third", (5,), (180, 128, 210), _ANATOMY, _MIDDLE_ZONE, _LEFT),
    Segment("left_lower_third", "Left lower third", (6,), (140, 88, 172), _ANATOMY, _LOWER_ZONE, _LEFT),
)
LOBES = (
    Segment("right_upper_lobe", "Right upper lobe", (1,), (140, 186, 232), _ANATOMY, UPPER_LOBE, _RIGHT),
    Segment("right_middle_lobe", "Right middle lobe", (2,), (96, 196, 196), _ANATOMY, MIDDLE_LOBE, _RIGHT),
    Segment("right_lower_lobe", "Right lower lobe", (3,), (54, 108, 172), _ANATOMY, LOWER_LOBE, _RIGHT),
    Segment("left_upper_lobe", "Left upper lobe", (4,), (210, 168, 232), _ANATOMY, UPPER_LOBE, _LEFT),
    Segment("left_lower_lobe", "Left lower lobe", (5,), (140, 88, 172), _ANATOMY, LOWER_LOBE, _LEFT),
)
# It has a label of its own, so that no voxel of it can be taken for one of the two lobes.
UPPER_AND_MIDDLE_LOBES = Segment(
    "right_upper_and_middle_lobes", "Right upper and middle lobes", (6,), (118, 191, 214), _ANATOMY,
    Code("RUL-RML", PRIVATE_SCHEME, "Upper and middle lobes of right lung"), _RIGHT,
)  # fmt: skip
_DENSE = Code("DENSE-LUNG", PRIVATE_SCHEME, "Dense tissue or fluid in place of lung")
DENSE_LUNGS = (
    Segment("right_dense_lung", "Right dense lung, estimate", (1,), _ORANGE, _ALTERED, _DENSE, _RIGHT),
    Segment("left_dense_lung", "Left dense lung, estimate", (2,), _ORANGE, _ALTERED, _DENSE, _LEFT),
)


def is_lobe(segment: Segment) -> bool:
    return segment.kind in (UPPER_LOBE, MIDDLE_LOBE, LOWER_LOBE, UPPER_AND_MIDDLE_LOBES.kind)
