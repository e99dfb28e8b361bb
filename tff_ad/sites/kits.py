"""A kit: one party's key, the certificates that it trusts, and the file in which it states what it allows."""

import dataclasses
import datetime
import hashlib
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from tff_ad.errors import UserError
from tff_ad.settings import Checked, names_of, setting

COORDINATOR = "coordinator"
KIT_FILE = "kit.toml"
KEY = "own.key"
CERTIFICATES = "certificates"
# Of two sites, each can subtract its own part from the sum and read the other's.
MIN_SITES = 3
MOST_SITES = 200


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy(Checked):
    """What a site allows. `provision` writes each into the site's kit.toml, with its help."""

    unmasked_updates: bool = setting(False, "May the coordinator read this site's own updates, as robust rules need?")
    site_figures: bool = setting(False, "May the coordinator see this site's own test figures and losses?")
    fewer_than_three_sites: bool = setting(
        False, "May a total be released to which only one or two sites contribute? It then hides little."
    )
    least_subjects: int = setting(10, "Take part only with at least this many subjects to train on.", minimum=1)
    approve_runs: bool = setting(False, "Wait for the operator to approve each new run or evaluation?")
    epsilon: float | None = setting(
        None, "Allow private runs only, until their epsilons add up to this.", above=0, maximum=1e6
    )
    delta: float = setting(1e-4, "With epsilon: the most that those runs' deltas may add up to.", above=0, below=1)


@dataclasses.dataclass(frozen=True)
class Kit:
    """A party's kit, as its kit.toml states it.

    Attributes:
      address: Where the coordinator listens.
      sites: All who take part, sorted.
      proxy: The URL of the HTTP proxy through which a site dials, or "".
      fingerprints: The signing keys that the operator has stated for peers, by name.
    """

    folder: Path
    name: str
    address: tuple[str, int]
    sites: tuple[str, ...]
    policy: Policy
    proxy: str
    fingerprints: Mapping[str, str]

    @classmethod
    def load(cls, folder: Path | str, of_coordinator: bool) -> Self:
        path = Path(folder, KIT_FILE)
        if not path.is_file():
            raise UserError(f"--kit={folder} is not a kit. tff-ad provision writes one for each party.")
        try:
            stated = tomllib.loads(path.read_text("utf-8-sig"))
            name, address, sites = stated.pop("name"), stated.pop("address"), stated.pop("sites")
            proxy = _parse_proxy(stated.pop("proxy", ""))
            fingerprints = _parse_fingerprints(stated.pop("fingerprints", {}), Path(folder))
            if unknown := sorted(stated.keys() - names_of(Policy)):
                raise UserError(f"there is no setting {unknown[0]}.")
            policy = Policy(**stated)
            kit = cls(Path(folder), name, parse_address(address), site_names(sites), policy, proxy, fingerprints)
        except KeyError as missing:
            raise UserError(f"{path} has no {missing.args[0]}.") from None
        except ValueError as error:
            raise UserError(f"{path}: {str(error).removeprefix('--')}") from None
        if of_coordinator != (name == COORDINATOR):
            wanted = "the coordinator's" if of_coordinator else "a site's"
            raise UserError(f"--kit={folder} is the kit of {name}, and this command needs {wanted}.")
        if kit.certificate(name).public_key() != kit.key().public_key():
            raise UserError(f"{kit.folder / KEY} is not the key that the certificate of {name} was made for.")
        kit.refuse_expired()
        return kit

    def format_address(self) -> str:
        return "{}:{}".format(*self.address)

    def list_peers(self) -> list[str]:
        return [site for site in self.sites if site != self.name]

    def list_provisioned_sites(self) -> list[str]:
        """Returns every site that has a certificate in the kit, also one that was removed from `sites`."""
        return sorted(path.stem for path in (self.folder / CERTIFICATES).glob("*.crt") if path.stem != COORDINATOR)

    def certificate_path(self, party: str) -> Path:
        return self.folder / CERTIFICATES / f"{party}.crt"

    def certificate(self, party: str) -> x509.Certificate:
        path = self.certificate_path(party)
        try:
            return x509.load_pem_x509_certificate(path.read_bytes())
        except (OSError, ValueError):
            raise UserError(f"{path} is missing or damaged. Only provisioned sites can take part.") from None

    def key(self) -> ed25519.Ed25519PrivateKey:
        path = self.folder / KEY
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), None)
        except (OSError, ValueError):
            key = None
        if not isinstance(key, ed25519.Ed25519PrivateKey):
            raise UserError(f"{path} is missing or damaged. A site that made its own key copies it there.")
        return key

    def refuse_expired(self) -> None:
        now = datetime.datetime.now(datetime.UTC)
        for party in (self.name, *self.sites):
            if (end := self.certificate(party).not_valid_after_utc) < now:
                raise UserError(f"The certificate of {party} expired on {end:%Y-%m-%d}. Provision new kits for all.")


def compute_fingerprint(public_key: Any) -> str:
    """Returns a hash of `public_key` that is short enough to compare by telephone."""
    return hashlib.sha256(public_key.public_bytes_raw()).digest()[:16].hex("-", 2)


def _parse_proxy(proxy: object) -> str:
    if not (isinstance(proxy, str) and re.fullmatch(r"(http://([^@/\s]+@)?[A-Za-z0-9.-]+:\d{1,5}/?)?", proxy)):
        raise UserError('write proxy as "http://HOST:PORT" or "http://USER:PASSWORD@HOST:PORT".')
    return proxy


def _parse_fingerprints(fingerprints: object, kit_directory: Path) -> dict[str, str]:
    if not isinstance(fingerprints, dict):
        raise UserError('write fingerprints as { SITE = "FINGERPRINT" }.')
    for site, fingerprint in fingerprints.items():
        if not (kit_directory / CERTIFICATES / f"{site}.crt").is_file():
            raise UserError(f"fingerprints names {site}, which is not a provisioned site.")
        if not re.fullmatch(r"[0-9a-f]{4}(-[0-9a-f]{4}){7}", str(fingerprint).lower()):
            raise UserError(f"the fingerprint of {site} must be 8 groups of 4 hexadecimal digits, as site prints it.")
    return {site: fingerprint.lower() for site, fingerprint in fingerprints.items()}


def parse_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"([A-Za-z0-9.-]+):(\d{1,5})", str(address))
    if not (match and 0 < int(match[2]) < 2**16):
        raise UserError(f"write the coordinator's address as HOST:PORT, with a name or an IPv4 address, not {address}.")
    return match[1], int(match[2])


def site_names(names: object) -> tuple[str, ...]:
    """Checked and sorted. A name is also that of a folder and of a certificate."""
    if not (isinstance(names, list) and 0 < len(names) <= MOST_SITES):
        raise UserError(f"give a list of 1 to {MOST_SITES} sites.")
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", str(name)) or str(name).lower() == COORDINATOR:
            raise UserError(
                f"{name!r} cannot name a site. Use up to 40 letters, digits, - and _, and not {COORDINATOR}."
            )
    if len({str(name).lower() for name in names}) < len(names):
        raise UserError("two sites have the same name.")
    return tuple(sorted(map(str, names)))
