"""`provision`: a kit for the coordinator and for each site."""

import dataclasses
import datetime
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.x509.oid import NameOID

from tff_ad.errors import UserError
from tff_ad.settings import ProvisionSettings
from tff_ad.sites.credentials import PEM, build_certificate, build_name, serialize_private_key
from tff_ad.sites.kits import (
    CERTIFICATES,
    COORDINATOR,
    KEY,
    KIT_FILE,
    Policy,
    compute_fingerprint,
    parse_address,
    site_names,
)
from tff_ad.storage.files import replacing, require_vacant

_ISSUER_NAME = "tff-ad consortium"


def provision(settings: ProvisionSettings, out: Path | str) -> dict[str, str]:
    """Writes the kits into `out`, and returns the fingerprint of each party's key.

    A party trusts exactly the certificates in its own kit, so nobody can add a party later.
    """
    try:
        parse_address(settings.coordinator)
        sites = site_names([name.strip() for name in settings.sites.split(",") if name.strip()])
    except UserError as error:
        raise UserError(f"--coordinator and --sites: {error}") from None
    public = _requested_keys([path for path in settings.requests.split(",") if path], sites)
    keys = {name: ed25519.Ed25519PrivateKey.generate() for name in (COORDINATOR, *sites) if name not in public}
    public |= {name: key.public_key() for name, key in keys.items()}
    signer = ed25519.Ed25519PrivateKey.generate()
    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=settings.days)
    certificates = {
        name: build_certificate(name, _ISSUER_NAME, key, expiry, is_issuer=False).sign(signer, None).public_bytes(PEM)
        for name, key in public.items()
    }

    with replacing(require_vacant(out)) as partial:
        partial.mkdir(mode=0o700)
        for name in public:
            kit = partial / name
            kit.mkdir(mode=0o700)
            (kit / CERTIFICATES).mkdir()
            for party, certificate in certificates.items():
                (kit / CERTIFICATES / f"{party}.crt").write_bytes(certificate)
            (kit / KIT_FILE).write_text(_kit_file(name, settings.coordinator, sites))
            if name in keys:
                _write_key(kit / KEY, keys[name])
    return {name: compute_fingerprint(public[name]) for name in (COORDINATOR, *sites)}


def make_own_key(site: str, out: Path | str) -> str:
    """Writes a key that stays at the `site`, and a request to have it signed. Returns the key's fingerprint."""
    try:
        site_names([site])
    except UserError as error:
        raise UserError(f"--own_key: {error}") from None
    key = ed25519.Ed25519PrivateKey.generate()
    request = x509.CertificateSigningRequestBuilder().subject_name(build_name(site)).sign(key, None)
    with replacing(require_vacant(out)) as partial:
        partial.mkdir(mode=0o700)
        _write_key(partial / KEY, key)
        (partial / f"{site}.csr").write_bytes(request.public_bytes(PEM))
    return compute_fingerprint(key.public_key())


def _requested_keys(paths: Sequence[str], sites: Sequence[str]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for path in paths:
        try:
            request = x509.load_pem_x509_csr(Path(path).read_bytes())
            name = str(request.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value)
            is_valid = request.is_signature_valid and isinstance(request.public_key(), ed25519.Ed25519PublicKey)
        except (OSError, ValueError, IndexError):
            is_valid = False
        if not is_valid:
            raise UserError(f"--requests: {path} is not a request that provision --own_key wrote.")
        if name not in sites or name in keys:
            raise UserError(f"--requests: {path} is for {name}, which is not in --sites or has another request.")
        keys[name] = request.public_key()
    return keys


def _write_key(path: Path, key: ed25519.Ed25519PrivateKey) -> None:
    path.touch(mode=0o600)
    path.write_bytes(serialize_private_key(key))


def _kit_file(name: str, address: str, sites: Sequence[str]) -> str:
    def entry(help: str, values: Mapping[str, Any]) -> str:
        lines = (
            f"{key} = {json.dumps(value)}" if value is not None else f"# {key} = 8" for key, value in values.items()
        )
        return "\n".join([f"# {help}", *lines, ""])

    where = "Where the coordinator listens." + " 0.0.0.0 is every interface." * (name == COORDINATOR)
    entries = [
        entry("Whose kit this is.", {"name": name}),
        entry(where, {"address": address}),
        entry("Who takes part. Every party's list must be the same.", {"sites": sites}),
    ]
    if name != COORDINATOR:
        entries.append(entry('An HTTP proxy to dial through, as "http://HOST:PORT".', {"proxy": ""}))
        fingerprints = 'Signing keys that the other sites have told you directly, as { SITE = "FINGERPRINT" }.'
        entries.append(entry(fingerprints, {"fingerprints": {}}))
        entries += [entry(field.metadata["help"], {field.name: field.default}) for field in dataclasses.fields(Policy)]
    return "\n".join(entries)
