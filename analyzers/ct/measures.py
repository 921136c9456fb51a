"""The numbers that the CT analyzers report. docs/ct.md defines each."""

from analyzers.results import PRIVATE_SCHEME, Code, Measure, Unit

PERCENT = Unit(Code("%", "UCUM", "%"), "%", 1)
LITRES = Unit(Code("l", "UCUM", "l"), "L", 2)
HU = Unit(Code("[hnsf'U]", "UCUM", "Hounsfield unit"), "HU", 0)
RATIO = Unit(Code("1", "UCUM", "no units"), "", 2)


def _private(value: str, meaning: str) -> Code:
    return Code(value, PRIVATE_SCHEME, meaning)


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

INSPIRATORY_VOLUME = Measure(
    "inspiratory_volume_l", "Inspiratory volume", LITRES, Code("118565006", "SCT", "Volume")
)
EXPIRATORY_VOLUME = Measure(
    "expiratory_volume_l", "Expiratory volume", LITRES, _private("VOL-EXPIRATION", "Volume on expiration")
)
LAA950 = Measure("laa950_pct", "LAA-950", PERCENT, _private("LAA-950", "Low attenuation area, -950 HU"))
PERC15 = Measure("perc15_hu", "Perc15", HU, _private("PERC15", "15th percentile of attenuation"))
MEAN_DENSITY = Measure(
    "mean_hu",
    "Mean density",
    HU,
    Code("112031", "DCM", "Attenuation Coefficient"),
    derivation=Code("373098007", "SCT", "Mean"),
)
HAA = Measure("haa_pct", "HAA", PERCENT, _private("HAA", "High attenuation area, -600 to -250 HU"))

LAA856 = Measure("laa856_pct", "LAA-856", PERCENT)
TLC = Measure("tlc_l", "TLC", LITRES)
FRC = Measure("frc_l", "FRC", LITRES)
JACOBIAN = Measure("jacobian", "J", RATIO)
ADI = Measure("adi", "ADI", RATIO)
SRI = Measure("sri", "SRI", RATIO)
AIR_CHANGE = Measure("air_volume_change", "ΔV_air^f", RATIO)

LUNG_OVERLAP = Measure("lung_dice", "Lung overlap", RATIO, _private("REG-DICE", "Registration: lung Dice"))
VESSEL_MATCH = Measure(
    "vessel_correlation",
    "Vessel match",
    RATIO,
    _private("REG-CORRELATION", "Registration: vessel correlation"),
)
FOLDING = Measure("folded_pct", "Folding", PERCENT, _private("REG-FOLDED", "Registration: folded lung"))

IN_ORDER = (
    *PRM_SHARES, INSPIRATORY_VOLUME, EXPIRATORY_VOLUME, LAA950, PERC15, MEAN_DENSITY, HAA, EXCLUDED,
    *PRM_SHARES_OF_EXPIRATION, LAA856, TLC, FRC, JACOBIAN, ADI, SRI, AIR_CHANGE,
)  # fmt: skip
