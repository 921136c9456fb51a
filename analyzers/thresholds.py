"""The HU values that define the CT measures. A voxel at a threshold counts as below it."""

from dataclasses import dataclass

AIR_HU, TISSUE_HU = -1000.0, 55.0
EMPHYSEMA_HU = -950  # on inspiration
MILD_EMPHYSEMA_HU = -910
TRAPPING_HU = -856  # on expiration
PARENCHYMAL_DISEASE_ABOVE_HU = -810  # on inspiration
PRM_CEILING_HU = -500  # denser voxels are vessel or consolidation, and stay out of the map
HIGH_ATTENUATION_HU = (-600, -250)  # both ends included
NOTABLE_HAA_PCT = 12  # in less of the lung than this, high attenuation is mostly the edges of vessels
# What a user may set: wider than the published values, but narrow enough to catch a lost sign or a swap.
EMPHYSEMA_RANGE_HU, TRAPPING_RANGE_HU = (-1000, -880), (-950, -750)


@dataclass(frozen=True)
class Thresholds:
    """The thresholds that a user may set. They do not change LAA-950, LAA-910 or LAA-856."""

    emphysema_hu: int = EMPHYSEMA_HU
    trapping_hu: int = TRAPPING_HU

    def __post_init__(self) -> None:
        for name, hu, (lowest, highest) in (
            ("emphysema", self.emphysema_hu, EMPHYSEMA_RANGE_HU),
            ("air trapping", self.trapping_hu, TRAPPING_RANGE_HU),
        ):
            if hu not in range(lowest, highest + 1):
                raise ValueError(
                    f"The {name} threshold is {hu} HU; it must be a whole number from {lowest} to {highest}."
                )
        if self.emphysema_hu >= self.trapping_hu:
            raise ValueError(
                f"The emphysema threshold ({self.emphysema_hu} HU) must be below "
                f"the air trapping threshold ({self.trapping_hu} HU)."
            )

    @property
    def emphysema_parameter(self) -> str:
        return f"Emphysema threshold −{-self.emphysema_hu} HU on inspiration"

    @property
    def trapping_parameter(self) -> str:
        return f"Air trapping threshold −{-self.trapping_hu} HU on expiration"


STANDARD_THRESHOLDS = Thresholds()
