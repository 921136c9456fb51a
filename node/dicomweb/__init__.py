"""The DICOMweb client, and the multipart bodies that it shares with the server in `node.web.dicomweb`."""
