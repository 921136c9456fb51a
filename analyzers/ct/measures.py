"""The numbers that the CT analyzers report. docs/ct.md defines each."""

from analyzers.results import PRIVATE_SCHEME, Code, Measure, Unit
from analyzers.thresholds import EMPHYSEMA_HU, MILD_EMPHYSEMA_HU

PERCENT = Unit(Code("%", "UCUM", "%"), "%", 1)
LITRES = Unit(Code("l", "UCUM", "l"), "L", 2)
MILLILITRES = Unit(Code("ml", "UCUM", "ml"), "mL", 0)
POINTS = Unit(PERCENT.code, "points", 1)  # a difference between two percentages
HU = Unit(Code("[hnsf'U]", "UCUM", "Hounsfield unit"), "HU", 0)
RATIO = Unit(Code("1", "UCUM", "no units"), "", 2)


def _private(value: str, meaning: str) -> Code:
    return Code(value, PRIVATE_SCHEME, meaning)


def low_attenuation(threshold_hu: int) -> Measure:
    """Return the measure for the percentage of inspiratory lung at or below a threshold, such as LAA-950."""
    return Measure(
        f"laa{-threshold_hu}_pct",
        f"LAA{threshold_hu}",
        PERCENT,
        _private(f"LAA{threshold_hu}", f"Low attenuation area, {threshold_hu} HU"),
        definition=f"low-attenuation area, at or below −{-threshold_hu} HU on inspiration",
    )


def lobar_difference(threshold_hu: int) -> Measure:
    """Return the measure of how far a lobe's low-attenuation area exceeds that of the neighbouring lobe."""
    laa = f"LAA{threshold_hu}"
    return Measure(
        f"laa{-threshold_hu}_difference_pct",
        f"{laa} difference",
        POINTS,
        _private(f"{laa}-DIFF", f"Low attenuation area, {threshold_hu} HU, minus that of the adjacent lobe"),
        definition="in points: upper or middle lobe minus lower lobe, and lower lobe minus upper lobe",
        by_lobe=True,
    )


NORMAL = Measure("normal_pct", "Normal", PERCENT, _private("PRM-NORMAL", "PRM normal"), headline=True)
FSAD = Measure(
    "fsad_pct", "fSAD", PERCENT, _private("PRM-FSAD", "PRM functional small airways disease"), headline=True
)
EMPHYSEMA = Measure(
    "emphysema_pct", "Emphysema", PERCENT, _private("PRM-EMPHYSEMA", "PRM emphysema"), headline=True
)
UNCLASSIFIED = Measure(
    "unclassified_pct", "Unclassified", PERCENT, _private("PRM-UNCLASSIFIED", "PRM unclassified")
)
PRM_SHARES = (NORMAL, FSAD, EMPHYSEMA, UNCLASSIFIED)
PRM_SHARES_OF_EXPIRATION = tuple(
    Measure(f"expiratory_{share.key}", f"{share.label}, by expiratory volume", PERCENT)
    for share in PRM_SHARES
)
EXCLUDED = Measure(
    "excluded_pct",
    "Too dense for PRM",
    PERCENT,
    _private("PRM-EXCLUDED", "Lung above -500 HU, left out of PRM"),
)

PARENCHYMAL_DISEASE = Measure(
    "parenchymal_disease_pct",
    "Parenchymal disease",
    PERCENT,
    _private("PRM-PD", "PRM parenchymal disease, above -810 HU"),
    by_region=True,
    definition="above −810 HU on inspiration; this lung is also counted in Normal or fSAD",
)

_VOLUME = Code("118565006", "SCT", "Volume")
VOLUME = Measure("volume_l", "Lung volume", LITRES, _VOLUME, headline=True)
INSPIRATORY_VOLUME = Measure("inspiratory_volume_l", "Inspiratory volume", LITRES, _VOLUME, by_lobe=True)
EXPIRATORY_VOLUME = Measure(
    "expiratory_volume_l", "Expiratory volume", LITRES, _private("VOL-EXPIRATION", "Volume on expiration")
)
COLLAPSE = Measure(
    "collapse_pct",
    "Expiratory collapse",
    PERCENT,
    _private("VOL-COLLAPSE", "Fall in volume on expiration"),
    definition="the share of inspiratory volume that is lost on expiration",
    by_lobe=True,
)
DENSE_LUNG = Measure(
    "dense_lung_ml",
    "Dense, not counted",
    MILLILITRES,
    _private("VOL-DENSE", "Estimated volume of dense tissue or fluid in place of lung"),
)
LAA950, LAA910 = low_attenuation(EMPHYSEMA_HU), low_attenuation(MILD_EMPHYSEMA_HU)
PERC15 = Measure(
    "perc15_hu",
    "Perc15",
    HU,
    _private("PERC15", "15th percentile of attenuation"),
    definition="15th percentile of lung density on inspiration",
)
MEAN_DENSITY = Measure(
    "mean_hu",
    "Mean density",
    HU,
    Code("112031", "DCM", "Attenuation Coefficient"),
    derivation=Code("373098007", "SCT", "Mean"),
)
HAA = Measure(
    "haa_pct",
    "HAA",
    PERCENT,
    _private("HAA", "High attenuation area, -600 to -250 HU"),
    by_region=True,
    definition="high-attenuation area, −600 to −250 HU on inspiration",
)
LAA856 = Measure(
    "laa856_pct",
    "LAA-856",
    PERCENT,
    _private("LAA-856", "Low attenuation area on expiration, -856 HU"),
    definition="low-attenuation area, at or below −856 HU on expiration",
)
DENSITY_RATIO = Measure(
    "density_ratio",
    "E/I density ratio",
    RATIO,
    _private("EI-RATIO", "Expiratory to inspiratory mean density ratio"),
    definition="mean HU on expiration over mean HU on inspiration",
)
SAMPLE_LAA856 = Measure(
    "sample_laa856_pct",
    "LAA-856, sample",
    PERCENT,
    _private("SAMPLE-LAA-856", "Low attenuation area on spaced expiratory slices, -856 HU"),
    definition="low-attenuation area, at or below −856 HU on the spaced expiratory slices",
)
SAMPLE_DENSITY_RATIO = Measure(
    "sample_density_ratio",
    "E/I ratio, sample",
    RATIO,
    _private("SAMPLE-EI-RATIO", "Expiratory to inspiratory mean density ratio on spaced slices"),
    definition="mean HU of the expiratory slices over that of the matched inspiratory slices",
)

UNSMOOTHED_LAA950 = Measure("unsmoothed_laa950_pct", "LAA-950, unsmoothed", PERCENT)
TLC = Measure("tlc_l", "TLC", LITRES)
FRC = Measure("frc_l", "FRC", LITRES)
JACOBIAN = Measure("jacobian", "J", RATIO)
ADI = Measure("adi", "ADI", RATIO)
SRI = Measure("sri", "SRI", RATIO)
AIR_CHANGE = Measure("air_volume_change", "ΔV_air^f", RATIO)

LUNG_OVERLAP = Measure(
    "lung_dice", "Lung overlap", RATIO, _private("REG-DICE", "Registration: lung Dice"), at_least=0.9
)
VESSEL_MATCH = Measure(
    "vessel_correlation",
    "Vessel match",
    RATIO,
    _private("REG-CORRELATION", "Registration: vessel correlation"),
    at_least=0.7,
)
FOLDING = Measure(
    "folded_pct", "Folding", PERCENT, _private("REG-FOLDED", "Registration: folded lung"), at_most=0.1
)

# Ratios, not percentages, and never named after the fissure: fissure integrity is quoted that way.
RIGHT_OBLIQUE_SUPPORT, HORIZONTAL_SUPPORT, LEFT_OBLIQUE_SUPPORT = (
    Measure(
        f"{name.replace(' ', '_')}_support",
        f"{name.capitalize()} boundary",
        RATIO,
        _private(code, f"Image support, {name} boundary (not fissure integrity)"),
    )
    for name, code in (
        ("right oblique", "SUPPORT-RO"),
        ("horizontal", "SUPPORT-H"),
        ("left oblique", "SUPPORT-LO"),
    )
)

REPORT_ORDER = (
    *PRM_SHARES, PARENCHYMAL_DISEASE, VOLUME, INSPIRATORY_VOLUME, EXPIRATORY_VOLUME, COLLAPSE, LAA950, LAA910,
    PERC15, MEAN_DENSITY, HAA, LAA856, DENSITY_RATIO, SAMPLE_LAA856, SAMPLE_DENSITY_RATIO, EXCLUDED,
    *PRM_SHARES_OF_EXPIRATION, TLC, FRC, JACOBIAN, ADI, SRI, AIR_CHANGE, UNSMOOTHED_LAA950,
)  # fmt: skip


def report_position(measure: Measure) -> int:
    """Return a sort key. A low-attenuation area at a user's own threshold sorts beside LAA-950."""
    return REPORT_ORDER.index(measure if measure in REPORT_ORDER else LAA950)
