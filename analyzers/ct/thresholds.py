"""The densities that define the measures. Each limit is inclusive."""

EMPHYSEMA_HU = -950  # on inspiration
TRAPPING_HU = -856  # on expiration
PRM_CEILING_HU = -500  # denser voxels are vessel or consolidation, and stay out of the map
HIGH_ATTENUATION_HU = (-600, -250)
