"""Reading DICOM: files into studies (`studies.find_studies`), and CT series into volumes (`stacks`)."""
