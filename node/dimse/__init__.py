"""DICOM networking (DIMSE): the listener, and the associations that the node opens to its peers."""
