"""The keys that a site makes itself, and those of its peers that it has pinned.

They are stored in the site's output directory and not in its kit, whose contents whoever provisions can choose.
"""

import logging
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ed25519

from tff_ad.sites.kits import Kit, compute_fingerprint
from tff_ad.sites.refusals import Reason, Refusal
from tff_ad.storage.files import write_json
from tff_ad.storage.run_folder import FORMAT_VERSION, read_versioned

KEYSTORE = "keys.json"
_logger = logging.getLogger(__name__)


class Keystore:
    """Opens the keys in `site_directory`, and generates them at first start.

    Attributes:
      signing_key: Signs this site's offers. It never leaves the site.
    """

    def __init__(self, site_directory: Path) -> None:
        self._path = site_directory / KEYSTORE
        if not self._path.exists():
            keys = {"signing_key": secrets.token_hex(32), "consortium_key": secrets.token_hex(32)}
            write_json(self._path, {"format_version": FORMAT_VERSION, **keys, "is_agreed": False, "peers": {}})
        self._content = read_versioned(self._path)
        self.signing_key = ed25519.Ed25519PrivateKey.from_private_bytes(bytes.fromhex(self._content["signing_key"]))

    def get_fingerprint(self) -> str:
        return compute_fingerprint(self.signing_key.public_key())

    def get_peer_fingerprints(self, kit: Kit) -> dict[str, str]:
        """Returns the pinned fingerprint of each peer that has one. Those stated in `kit` take precedence."""
        pinned = {**self._content["peers"], **kit.fingerprints}
        return {peer: pinned[peer] for peer in kit.list_peers() if peer in pinned}

    def pin_peers(self, kit: Kit, fingerprints: Mapping[str, str]) -> None:
        """Pins the peers' `fingerprints` at first contact. Raises `Refusal` if one differs from its pin."""
        pinned = self.get_peer_fingerprints(kit)
        for peer, fingerprint in fingerprints.items():
            if pinned.get(peer, fingerprint) != fingerprint:
                raise Refusal(
                    Reason.PEER_KEY_CHANGED,
                    f"The signing key of {peer} is pinned as {pinned[peer]}, and the coordinator relayed "
                    f"{fingerprint}. Ask {peer} directly. Only if its own terminal shows the new one, add it to "
                    f'kit.toml as fingerprints = {{ {peer} = "{fingerprint}" }}.',
                )
        for peer in sorted(fingerprints.keys() - pinned.keys()):
            _logger.info("First contact with %s. Its signing key is pinned as %s.", peer, fingerprints[peer])
        self._update(peers={**self._content["peers"], **fingerprints})

    def get_key_proposal(self) -> bytes:
        """Returns this site's consortium key, after a byte that is 1 once the sites have agreed on it."""
        return bytes([self._content["is_agreed"]]) + bytes.fromhex(self._content["consortium_key"])

    def agree_on_consortium_key(self, proposals: Mapping[str, bytes]) -> bytes:
        """Returns the key that the sites share, given every site's `get_key_proposal` in `proposals`.

        That is the key agreed on earlier, which never changes since it fixes the blocks, or else the first site's.
        """
        agreed_keys = {proposal[1:] for proposal in proposals.values() if proposal[0]}
        if len(agreed_keys) > 1:
            raise Refusal(Reason.OTHER_CONSORTIUM)
        key = agreed_keys.pop() if agreed_keys else proposals[min(proposals)][1:]
        self._update(consortium_key=key.hex(), is_agreed=True)
        return key

    def _update(self, **changes: Any) -> None:
        content = self._content | changes
        if content != self._content:
            write_json(self._path, content)
            self._content = content
