"""DICOM images in, typed results out. No network, database or config file."""
