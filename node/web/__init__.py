"""The HTTP server: authentication, the console, DICOMweb, health and metrics."""
