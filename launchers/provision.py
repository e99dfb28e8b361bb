"""Writes a kit for the coordinator and for each site of a consortium.

usage: tff-ad provision --coordinator=HOST:PORT --sites=A,B,C --out=KITS
       tff-ad provision --own_key=A --out=DIR
"""

from tff_ad.errors import UserError, require_sites_extra
from tff_ad.settings import ProvisionSettings

from .arguments import Command


def main(arguments: list[str]) -> None:
    command = Command(__doc__)
    command.add_path("out", "A new folder for the kits, or for a site's own key.")
    command.add_path("own_key", "At a site: make its key, and a request to have that signed.", required=False)
    command.add_settings(ProvisionSettings)
    given = command.parse(arguments)
    out, site = given.pop("out"), given.pop("own_key", None)
    if site and given:
        raise UserError("--own_key takes only --out.")
    settings = ProvisionSettings(**given)
    require_sites_extra()

    from tff_ad.sites.provision import make_own_key, provision

    if site:
        print(f"The key's fingerprint is {make_own_key(site, out)}.")
        print(f"Send {out}/{site}.csr to whoever provisions. Copy {out}/own.key into the kit that you get back.")
        return
    for name, fingerprint in provision(settings, out).items():
        print(f"{fingerprint}  {out}/{name}")
    print("Hand each site its own folder by a safe route, and delete your copy.")
    print("These are the kits' keys. The ones to compare between sites are the signing keys that `site` prints.")
