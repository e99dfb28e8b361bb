"""Serves a consortium's runs from this hospital's files, which stay here.

usage: tff-ad site --kit=KIT --task=TASK --data=PATH --out=DIR
       tff-ad site --out=DIR --approve=CODE
"""

from pathlib import Path

from tff_ad.errors import UserError, require_sites_extra
from tff_ad.settings import DataSettings, names_of

from .arguments import Command, peek
from .inspect import data_settings


def main(arguments: list[str]) -> None:
    is_approval = bool(peek(arguments, "approve"))
    command = Command(__doc__)
    command.add_path("kit", "This site's kit, from provision.", required=not is_approval)
    command.add_path("out", "The directory for this site's keys, records, reports and its log of what it sent.")
    command.add_path("approve", "The code of a request that the running site has printed.", required=False)
    command.add_settings(DataSettings, only=names_of(DataSettings) - {"age_bands"})
    command.add_task_options(peek(arguments, "task"), task_required=not is_approval)
    flags = command.parse(arguments)
    output_directory = flags.pop("out")
    code = flags.pop("approve", "")
    if is_approval:
        if flags:
            raise UserError("--approve takes only --out.")
        from tff_ad.sites.approvals import Approvals

        print(f"Approved. {Approvals(Path(output_directory)).approve(code)}")
        return
    kit = flags.pop("kit")
    settings = data_settings(flags)
    require_sites_extra()

    from tff_ad.reports.terminal import print_description
    from tff_ad.sites.site import Site

    site = Site(kit, settings, output_directory)
    print_description(site.inspect())
    keystore = site.resources.keystore
    print(f"Signing key of this site, {site.kit.name}: {keystore.get_fingerprint()}")
    pinned = keystore.get_peer_fingerprints(site.kit)
    for peer in site.kit.list_peers():
        print(f"Signing key of {peer}: {pinned.get(peer, 'to be pinned at first contact')}")
    print("Compare these with the other sites directly, not through the coordinator.", flush=True)
    site.serve()
