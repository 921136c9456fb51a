"""Results in, DICOM objects out: SR, SEG and secondary captures."""
