"""One writer for each kind of DICOM object, and the series and codes that they share."""
