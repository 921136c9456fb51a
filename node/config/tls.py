"""Certificates, and the TLS contexts made from them."""

import ssl
from typing import Annotated, Self

from pydantic import Field, model_validator

from node.config.values import LocalPath, Settings

PemFile = Annotated[LocalPath, Field(description="the path of a PEM file")]


class Tls(Settings):
    certificate: PemFile | None = None  # this node's own, followed by any intermediate ones
    key: PemFile | None = None  # unless the certificate's file holds it
    trusted: PemFile | None = None  # the authorities that may sign the other side's certificate

    def client_context(self) -> ssl.SSLContext:
        """Check the peer's certificate and host name, against the system's authorities if none is trusted."""
        return self._identified(ssl.create_default_context(cafile=self.trusted))

    def server_context(self) -> ssl.SSLContext:
        """Demand a certificate of each caller, if any authority is trusted."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if self.trusted:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(self.trusted)
        return self._identified(context)

    def _identified(self, context: ssl.SSLContext) -> ssl.SSLContext:
        if self.certificate:
            context.load_cert_chain(self.certificate, self.key, password="")  # or OpenSSL would prompt
        return context

    @model_validator(mode="after")
    def _usable(self) -> Self:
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
            raise ValueError("Give PEM files, and the certificate's own key with no password.") from error
        return self


class ListeningTls(Tls):
    certificate: PemFile


def explain_tls_failure(error: ssl.SSLError) -> str:
    """Say why a call over TLS failed, in words that follow the peer's name."""
    if isinstance(error, ssl.SSLCertVerificationError):
        is_misnamed = "mismatch" in error.verify_message
        advice = "Call it by a name that is in" if is_misnamed else "Check tls.trusted against"
        found = error.verify_message.rstrip(".")
        return f"has a certificate that this node does not trust: {found}. {advice} its certificate."
    reason = (getattr(error, "reason", None) or "connection closed").lower().replace("_", " ")
    if "alert" in reason and any(word in reason for word in ("certificate", "unknown ca")):
        return f"did not accept this node's certificate ({reason}). Check tls.certificate."
    return f"did not agree on TLS ({reason}). Check that it uses TLS, and trusts this node's certificate."
