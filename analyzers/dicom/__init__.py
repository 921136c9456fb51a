"""Reading DICOM files into studies, and CT series into volumes."""
