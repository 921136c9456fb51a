"""Display colours as DICOM stores them."""

import numpy as np

_XYZ_FROM_SRGB = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def dicom_cielab(colour_rgb: tuple[int, int, int]) -> tuple[int, ...]:
    """Convert sRGB to the scaled L*a*b* of PS3.3 C.10.7.1.1, with the D65 white that readers assume."""
    srgb = np.array(colour_rgb) / 255
    linear = np.where(srgb > 0.04045, ((srgb + 0.055) / 1.055) ** 2.4, srgb / 12.92)
    relative = _XYZ_FROM_SRGB @ linear / _XYZ_FROM_SRGB.sum(axis=1)
    x, y, z = np.where(relative > (6 / 29) ** 3, np.cbrt(relative), relative * 841 / 108 + 4 / 29)
    fractions = ((116 * y - 16) / 100, (500 * (x - y) + 128) / 255, (200 * (y - z) + 128) / 255)
    return tuple(round(0xFFFF * float(fraction)) for fraction in fractions)
