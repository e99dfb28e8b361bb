"""Kits, and the terms that a site refuses before it reads any data."""

import datetime
import shutil

import pytest
from consortia import CLASSES, NAMES, edit_kit, write_kits

from tff_ad import UserError, run_settings
from tff_ad.launchers.main import run
from tff_ad.settings import DataSettings
from tff_ad.sites import kits as kit_module
from tff_ad.sites.consortium import Consortium
from tff_ad.sites.kits import Kit
from tff_ad.sites.messages import VERSION, Message
from tff_ad.sites.site import Site
from tff_ad.sites.terms import proposed
from tff_ad.sites.transport import Received
from tff_ad.task import load_task, resolved


@pytest.fixture(scope="module")
def kits(tmp_path_factory):
    return write_kits(tmp_path_factory.mktemp("guards") / "kits")


def build_request(kits, **changes):
    settings = resolved(run_settings("mri", engine="sites", kit="kit", classes=CLASSES))
    terms = proposed("0" * 32, Kit.load(kits / "coordinator", True), settings, load_task(settings), [])
    terms["settings"] |= changes
    return {"verb": "open", "session": "one", "number": 1, "terms": terms}


@pytest.mark.parametrize("name", ["algorithm", "keras_model", "aggregator", "hyperparameters", "task_options", "data"])
def test_a_request_with_code_is_refused_unread(kits, tmp_path, name):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef f(): pass\n")
    code = f"{tmp_path}/code.py:f"
    value = {"keras_model": code} if name in ("hyperparameters", "task_options") else code
    site = Site(kits / "east", DataSettings(task="mri"), tmp_path / "out")
    reply = Message.decode(site.reply_to(Message(build_request(kits, **{name: value})).encode()))
    assert reply.header["refusal"] == "SETTINGS"
    assert not (tmp_path / "ran").exists()


def test_a_setting_that_is_not_shared_is_refused_though_harmless(kits, tmp_path):
    site = Site(kits / "east", DataSettings(task="mri"), tmp_path / "out")
    assert (
        Message.decode(site.reply_to(Message(build_request(kits, workers=64)).encode())).header["refusal"] == "SETTINGS"
    )


def test_a_site_downloads_nothing_that_it_was_not_started_for(kits, tmp_path):
    asked = build_request(kits, task="speech", model="whisper", task_options={"encoder": "some/name"})
    site = Site(kits / "east", DataSettings(task="speech"), tmp_path / "out")
    assert Message.decode(site.reply_to(Message(asked).encode())).header["refusal"] == "PRETRAINED"


def test_two_sites_need_consent(tmp_path):
    pair = write_kits(tmp_path / "kits", NAMES[:2])
    site = Site(pair / "east", DataSettings(task="mri"), tmp_path / "out")
    assert Message.decode(site.reply_to(Message(build_request(pair)).encode())).header["refusal"] == "FEW_SITES"


def test_both_sides_name_both_versions(kits, tmp_path, caplog):
    site = Site(kits / "east", DataSettings(task="mri"), tmp_path / "out")
    reply = Message.decode(site.reply_to(Message(build_request(kits) | {"version": "9.9"}).encode()))
    assert reply.header["refusal"] == "VERSION"
    assert f"tff-ad 9.9, and this site {VERSION}" in caplog.text
    with Consortium(Kit.load(kits / "coordinator", True), Message({})) as consortium:
        consortium._transport._inbox.put(Received("east", 0, Message({"version": "9.9"}).encode()))
        with pytest.raises(UserError, match=f"east runs tff-ad 9.9, and the coordinator {VERSION}"):
            consortium.open()


def test_a_site_may_keep_its_own_key(tmp_path, capsys):
    assert run(["provision", "--own_key=east", f"--out={tmp_path}/own"]) == 0
    fingerprint = capsys.readouterr().out.split()[4].rstrip(".")
    flags = ["--coordinator=localhost:1", "--sites=east,north,west", f"--requests={tmp_path}/own/east.csr"]
    assert run(["provision", *flags, f"--out={tmp_path}/kits"]) == 0
    assert f"{fingerprint}  {tmp_path}/kits/east" in capsys.readouterr().out
    with pytest.raises(UserError, match="made its own key copies it there"):
        Kit.load(tmp_path / "kits/east", False)
    shutil.copy(tmp_path / "own/own.key", tmp_path / "kits/east")
    assert Kit.load(tmp_path / "kits/east", False).sites == NAMES
    assert sorted(path.parent.name for path in (tmp_path / "kits").rglob("*.key")) == ["coordinator", *NAMES]


def test_an_expired_or_misspelt_kit_is_named(tmp_path, monkeypatch):
    kits = write_kits(tmp_path / "kits", days=1)
    edit_kit(kits / "north", unmasked_updates="no")
    with pytest.raises(UserError, match=r"kit\.toml: unmasked_updates='no': must be of type bool"):
        Kit.load(kits / "north", False)
    edit_kit(kits / "west", proxy="proxy:3128")
    with pytest.raises(UserError, match="write proxy as"):
        Kit.load(kits / "west", False)
    edit_kit(kits / "west", proxy="", fingerprints={"east": "1234"})
    with pytest.raises(UserError, match="the fingerprint of east must be"):
        Kit.load(kits / "west", False)
    with pytest.raises(UserError, match="needs the coordinator's"):
        Kit.load(kits / "east", True)

    class Later(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return super().now(tz) + datetime.timedelta(days=2)

    monkeypatch.setattr(kit_module.datetime, "datetime", Later)
    with pytest.raises(UserError, match="The certificate of east expired on"):
        Kit.load(kits / "east", False)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"partition": "dirichlet"}, "none is simulated"),
        ({"attack": "noise", "attackers": 1}, "only simulated"),
        ({"algorithm": "centralized"}, "pools the data"),
        ({"clients_per_round": 2}, "would reveal a single one"),
        ({"data": "scans"}, "in its own site command"),
        ({"keras_model": "own.py:model"}, "only installed code"),
        ({"dp_epsilon": 1, "unmasked": True}, "only its share of the noise"),
        ({"fair_groups": "site"}, "needs --site_figures"),
        ({"classes": "CN"}, "two or more"),
        ({"engine": "local"}, "needs --engine=sites"),
    ],
)
def test_what_means_nothing_across_sites_is_refused(setting, reason):
    with pytest.raises(UserError, match=reason):
        run_settings("mri", **{"engine": "sites", "kit": "kit", "classes": CLASSES, **setting})
