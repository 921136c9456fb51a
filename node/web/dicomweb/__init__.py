"""The DICOMweb server: the STOW-RS, QIDO-RS and WADO-RS routes under /dicom-web."""
