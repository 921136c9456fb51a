"""The `tls` settings of a listener or a peer, and the SSL contexts made from them."""

import ssl
from typing import Annotated, Self

from pydantic import Field, model_validator

from node.config.values import LocalPath, Settings
from node.errors import PeerRejectionError, UnreachableError

PemFile = Annotated[LocalPath, Field(description="the path of a PEM file")]

_NAME_MISMATCH_CODES = (62, 64)  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH
_STRICT_CHECK_CODES = (78, *range(80, 94))  # the X509_V_ERR codes of VERIFY_X509_STRICT's checks
_STRICT_CHECKS = (
    "Python 3.13 and later refuse certificates that break RFC 5280, such as an authority's without keyUsage."
)
_CERTIFICATE_ALERTS = {  # values of `SSLError.reason`
    *("SSLV3_ALERT_NO_CERTIFICATE", "SSLV3_ALERT_BAD_CERTIFICATE", "SSLV3_ALERT_UNSUPPORTED_CERTIFICATE"),
    *("SSLV3_ALERT_CERTIFICATE_EXPIRED", "SSLV3_ALERT_CERTIFICATE_REVOKED", "TLSV1_ALERT_UNKNOWN_CA"),
    *("SSLV3_ALERT_CERTIFICATE_UNKNOWN", "TLSV13_ALERT_CERTIFICATE_REQUIRED"),
}


class Tls(Settings):
    certificate: PemFile | None = None  # this node's own, followed by any intermediate ones
    key: PemFile | None = None  # not needed if the certificate's file contains the key
    trusted: PemFile | None = None  # the authorities that may sign the other side's certificate

    def client_context(self) -> ssl.SSLContext:
        """Verify the peer's certificate and host name. Without `trusted`, use the system's authorities."""
        return self._with_certificate(ssl.create_default_context(cafile=self.trusted))

    def server_context(self) -> ssl.SSLContext:
        """With `trusted`, require a client certificate from each caller."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if self.trusted:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(self.trusted)
        return self._with_certificate(context)

    def _with_certificate(self, context: ssl.SSLContext) -> ssl.SSLContext:
        if self.certificate:
            context.load_cert_chain(self.certificate, self.key, password="")  # else OpenSSL prompts
        return context

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if self.key and not self.certificate:
            raise ValueError("Give the certificate that belongs to the key.")
        for path in filter(None, (self.certificate, self.key, self.trusted)):
            try:
                path.open("rb").close()
            except OSError as error:
                raise ValueError(f"{path} cannot be read: {error.strerror}.") from error
        try:
            self.server_context()
        except ssl.SSLError as error:
            raise ValueError(
                "Give PEM files. The key must fit the certificate and be unencrypted."
            ) from error
        return self


class ListeningTls(Tls):
    certificate: PemFile


def tls_failure(peer_location: str, error: ssl.SSLError) -> UnreachableError:
    """Say why a TLS connection to a peer failed. A peer that only closed it may be restarting."""
    was_closed = isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError)
    return (UnreachableError if was_closed else PeerRejectionError)(f"{peer_location} {_explain(error)}")


def explain_caller_failure(error: ssl.SSLError) -> str:
    """Say why the TLS handshake with a caller failed."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"The caller's certificate is not trusted: {_why_untrusted(error)}"
    if error.reason in _CERTIFICATE_ALERTS:
        return f"The caller did not accept this node's certificate ({error.reason}). {_STRICT_CHECKS}"
    return f"The TLS handshake failed: {error.reason}."


def _why_untrusted(error: ssl.SSLCertVerificationError) -> str:
    if error.verify_code in _STRICT_CHECK_CODES:
        advice = f"{_STRICT_CHECKS} Have that certificate issued again."
    elif error.verify_code in _NAME_MISMATCH_CODES:
        advice = "Call it by a name that is in its certificate."
    else:
        advice = "Check tls.trusted against its certificate."
    return f"{error.verify_message.rstrip('.')}. {advice}"


def _explain(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"has a certificate that this node does not trust: {_why_untrusted(error)}"
    code = getattr(error, "reason", None) or "CONNECTION_CLOSED"
    reason = code.lower().replace("_", " ")
    if code in _CERTIFICATE_ALERTS:
        return f"did not accept this node's certificate ({reason}). Check tls.certificate."
    return f"did not agree on TLS ({reason}). Check that it uses TLS, and trusts this node's certificate."
