# TLS on every connection, and no secret in this file. docs/config.md explains every key.
dicom:
  host: 192.0.2.10
  port: 2762
  tls:
    certificate: secrets/node.pem  # with its key
    trusted: secrets/hospital-ca.pem  # callers need a certificate too
web:
  host: 192.0.2.10
  port: 8443
  tls: {certificate: secrets/node.pem}
  tokens:
    admin: "${PARENCHYMA_TOKEN}"
    orthanc: {token: "${file:secrets/orthanc-token}", role: store}
  oidc:
    issuer: https://login.example.org/realms/staff
    client_id: parenchyma
    client_secret: "${file:secrets/oidc-secret}"
    console_url: https://parenchyma.example.org:8443
    roles: {radiologists: operate, pacs-admins: admin}
peers:
  pacs:
    ae_title: PACS
    host: [pacs.example.org, 192.0.2.32/28]
    port: 2762
    tls: {certificate: secrets/node.pem, trusted: secrets/hospital-ca.pem}
  archive:
    url: https://archive.example.org/dicom-web
    username: parenchyma
    password: "${file:secrets/archive-password}"
send_to: [pacs]
alerts:
  to: {mail: "mailtos://smtp.example.org?from=parenchyma@example.org&to=pacs-team@example.org"}
audit_syslog: /dev/log
