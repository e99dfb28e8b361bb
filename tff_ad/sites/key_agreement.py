"""How the sites authenticate each other through an untrusted coordinator, and agree on a session's secrets."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric import ed25519, x25519
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tff_ad.sites.keystore import Keystore
from tff_ad.sites.kits import Kit, compute_fingerprint
from tff_ad.sites.refusals import Reason, Refusal
from tff_ad.sites.secure_aggregation import PairwiseMasks, derive_key

# Each envelope has a key of its own, so the nonce need not vary.
_NONCE = bytes(12)


class Statement(NamedTuple):
    """What a site tells its peers in its signed offer. The coordinator can read it.

    Attributes:
      is_synthetic: Whether its cohort is.
      allows_few_sites: Its policy's `fewer_than_three_sites`.
      trait_widths: The number of columns of each of its cohort's traits.
      released_sets: The opaque IDs of the subject sets that it has recorded as released.
    """

    is_synthetic: bool
    allows_few_sites: bool
    trait_widths: dict[str, int]
    released_sets: list[str]


class KeyAgreement:
    """One site's ephemeral key for the session whose opening request has the hash `session_digest`.

    The key is never stored, so a restart cannot use a mask again.
    """

    def __init__(self, kit: Kit, keystore: Keystore, session_digest: bytes) -> None:
        self._kit = kit
        self._keystore = keystore
        self._session_digest = session_digest
        self._exchange_key = x25519.X25519PrivateKey.generate()
        self._pair_secrets: dict[str, bytes] = {}

    def create_offer(self, statement: Statement) -> dict[str, str]:
        """Returns the public exchange key and `statement`, signed with the site's signing key and its kit's key."""
        signing_key = self._keystore.signing_key
        content = {
            "exchange_key": self._exchange_key.public_key().public_bytes_raw().hex(),
            "signing_key": signing_key.public_key().public_bytes_raw().hex(),
            "statement": statement._asdict(),
        }
        text = json.dumps(content)
        signed = self._get_signed_bytes(self._kit.name, text)
        return {
            "content": text,
            "signature": signing_key.sign(signed).hex(),
            "kit_signature": self._kit.key().sign(signed).hex(),
        }

    def accept_offers(self, offers: Mapping[str, Mapping[str, str]]) -> dict[str, Statement]:
        """Verifies each peer's offer, pins its signing key, and returns its statement.

        The peers come from the site's own kit, so the coordinator can omit none.
        """
        statements = {}
        fingerprints = {}
        pair_secrets = {}
        for peer in self._kit.list_peers():
            kit_key: Any = self._kit.certificate(peer).public_key()
            try:
                offer = offers[peer]
                signed = self._get_signed_bytes(peer, offer["content"])
                kit_key.verify(bytes.fromhex(offer["kit_signature"]), signed)
                content = json.loads(offer["content"])
                signing_key = ed25519.Ed25519PublicKey.from_public_bytes(bytes.fromhex(content["signing_key"]))
                signing_key.verify(bytes.fromhex(offer["signature"]), signed)
                exchange_key = x25519.X25519PublicKey.from_public_bytes(bytes.fromhex(content["exchange_key"]))
                pair_secrets[peer] = self._exchange_key.exchange(exchange_key)
                statements[peer] = Statement(**content["statement"])
            except (InvalidSignature, KeyError, TypeError, ValueError):
                raise Refusal(Reason.PEER_KEY, f"It is that of {peer}.") from None
            fingerprints[peer] = compute_fingerprint(signing_key)
        self._keystore.pin_peers(self._kit, fingerprints)
        self._pair_secrets = pair_secrets
        return statements

    def create_envelopes(self) -> dict[str, str]:
        """Returns this site's proposal for the consortium key, encrypted for each peer."""
        proposal = self._keystore.get_key_proposal()
        return {
            peer: self._create_cipher(peer, sender=self._kit.name).encrypt(_NONCE, proposal, None).hex()
            for peer in self._pair_secrets
        }

    def open_envelopes(self, envelopes: Mapping[str, Mapping[str, str]]) -> bytes:
        """Returns the consortium key, given each site's result of `create_envelopes` in `envelopes`."""
        proposals = {self._kit.name: self._keystore.get_key_proposal()}
        for peer in self._pair_secrets:
            try:
                ciphertext = bytes.fromhex(envelopes[peer][self._kit.name])
                proposals[peer] = self._create_cipher(peer, sender=peer).decrypt(_NONCE, ciphertext, None)
            except (InvalidTag, KeyError, TypeError, ValueError):
                raise Refusal(Reason.PEER_KEY, f"It is that of {peer}.") from None
        return self._keystore.agree_on_consortium_key(proposals)

    def create_masks(self) -> PairwiseMasks:
        return PairwiseMasks(self._kit.name, self._pair_secrets)

    def _create_cipher(self, peer: str, sender: str) -> AESGCM:
        return AESGCM(derive_key(self._pair_secrets[peer], f"envelope from {sender}".encode()))

    def _get_signed_bytes(self, site: str, content: str) -> bytes:
        return f"tff-ad offer {self._session_digest.hex()} {site} {content}".encode()
