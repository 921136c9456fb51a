# A first trial: Orthanc on this machine sends chest CT here, and gets the results back.
peers:
  pacs: {ae_title: ORTHANC, host: 127.0.0.1, port: 4242}
send_to: [pacs]
