"""Turns results and notices into DICOM objects (SR, SEG, secondary capture). Start at `render`."""
