"""Certificates, and the TLS credentials that gRPC takes.

Kits hold Ed25519 keys, which gRPC's TLS library accepts as issuers but not in a handshake. Each party therefore signs
a P-256 certificate for the current process with its kit's key, and trusts its peers' kit keys as issuers.
"""

import datetime
from collections.abc import Iterable
from typing import Any

import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from tff_ad.sites.kits import COORDINATOR, Kit

PEM = serialization.Encoding.PEM


def build_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def build_certificate(
    subject: str, issuer: str, public_key: Any, expiry: datetime.datetime, is_issuer: bool
) -> x509.CertificateBuilder:
    """Returns an unsigned certificate of `public_key`, valid until `expiry`. `is_issuer` allows it to sign others."""
    # Valid from yesterday, for a peer whose clock is behind.
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(build_name(issuer), build_name(subject), public_key, x509.random_serial_number())
    builder = builder.not_valid_before(start).not_valid_after(expiry)
    return builder.add_extension(x509.BasicConstraints(is_issuer, None), critical=True)


def serialize_private_key(key: Any) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def create_server_credentials(kit: Kit) -> grpc.ServerCredentials:
    """Returns credentials that require a client certificate issued by a site of the coordinator's `kit`."""
    roots = _build_trust_anchors(kit, kit.list_provisioned_sites())
    return grpc.ssl_server_credentials([_create_handshake_identity(kit)], roots, require_client_auth=True)


def create_channel_credentials(kit: Kit) -> grpc.ChannelCredentials:
    """Returns credentials that accept only a server certificate issued by the coordinator of the site's `kit`."""
    return grpc.ssl_channel_credentials(_build_trust_anchors(kit, [COORDINATOR]), *_create_handshake_identity(kit))


def identify_site(kit: Kit, client_certificate: bytes) -> str | None:
    """Returns the site of `kit` whose key signed the PEM `client_certificate`, or None."""
    certificate = x509.load_pem_x509_certificate(client_certificate)
    for site in kit.list_provisioned_sites():
        if certificate.issuer == build_name(_get_issuer_name(site)):
            public_key: Any = kit.certificate(site).public_key()
            try:
                public_key.verify(certificate.signature, certificate.tbs_certificate_bytes)
            except InvalidSignature:
                return None
            return site
    return None


def _get_issuer_name(party: str) -> str:
    return f"tff-ad kit of {party}"


def _create_handshake_identity(kit: Kit) -> tuple[bytes, bytes]:
    """Returns a new private key and its certificate, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    expiry = kit.certificate(kit.name).not_valid_after_utc
    builder = build_certificate(kit.name, _get_issuer_name(kit.name), key.public_key(), expiry, is_issuer=False)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(kit.name)]), critical=False)
    return serialize_private_key(key), builder.sign(kit.key(), None).public_bytes(PEM)


def _build_trust_anchors(kit: Kit, parties: Iterable[str]) -> bytes:
    """Wraps the kit key of each of the `parties` in a root certificate. TLS does not verify a root's own signature."""
    anchors = []
    for party in parties:
        certificate = kit.certificate(party)
        name = _get_issuer_name(party)
        builder = build_certificate(name, name, certificate.public_key(), certificate.not_valid_after_utc, True)
        anchors.append(builder.sign(kit.key(), None).public_bytes(PEM))
    return b"".join(anchors)
