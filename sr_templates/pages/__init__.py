"""Report pages and overlay slices, drawn with Pillow. Nothing here writes DICOM."""
