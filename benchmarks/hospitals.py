"""A coordinator and its sites on one machine, each in network, mount and process namespaces of its own.

It needs root, and must itself run in a network namespace with no way out, as `benchmarks.sites` arranges.
"""

import collections
import contextlib
import fcntl
import json
import os
import re
import select
import shutil
import struct
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .commands import TFF_AD, as_flags

COORDINATOR, ADDRESS = "coordinator", "192.0.2.1"
# Planted in every file's and subject's name, in a column of the manifest, and as one person's age.
MARKER, MARKER_AGE = "Zq7marker", 71.234567
_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def shell(line: str) -> None:
    subprocess.run(["sh", "-ec", line], check=True)


class Hospitals(contextlib.ExitStack):
    """Deals `files` (a manifest with absolute paths) to so many sites, with a given split.

    `delay` is the seconds that each packet to or from the coordinator is held.
    """

    def __init__(self, folder: Path, files: pd.DataFrame, sites: int, flags: dict[str, Any], delay: float = 0) -> None:
        super().__init__()
        self.folder, self.names, self._flags = folder, [f"site{number}" for number in range(sites)], flags
        self._source = Path(os.path.commonpath(list(files["path"])))
        self._holders: dict[str, int] = {}
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self.prefix: Sequence[str] = ()
        self._deal(files)
        sites_flag = f"--sites={','.join(self.names)}"
        shell(f"{TFF_AD} provision --coordinator={ADDRESS}:8443 {sites_flag} --out={folder}/kits > /dev/null")
        shell("ip link add name hub type bridge; ip link set dev hub up")
        self.callback(shell, "ip link delete dev hub")
        for number, name in enumerate([COORDINATOR, *self.names], 1):
            (folder / name).mkdir(exist_ok=True)
            shutil.move(folder / "kits" / name, folder / name / "kit")
            self._wire(name, number, delay if name == COORDINATOR else 0)
        self.callback(lambda: [self.kill(name) for name in list(self.running)])

    def allow(self, *consents: str) -> None:
        for kit in (self.folder / name / "kit/kit.toml" for name in self.names):
            kit.write_text(re.sub(rf"({'|'.join(consents)}) = false", r"\1 = true", kit.read_text()))

    def start(self, name: str, command: Sequence[object]) -> subprocess.Popen[bytes]:
        """Without any capability, and with the others' folders and the source of the data covered."""
        hidden = [self.folder / other for other in (COORDINATOR, *self.names) if other != name] + [self._source]
        script = "".join(f"mount -t tmpfs none {path}; " for path in hidden)
        script += 'exec setpriv --bounding-set=-all --inh-caps=-all "$@"'
        enter = ["nsenter", "-n", "-t", self._holders[name], "unshare", "-mpf", "--mount-proc", "--kill-child"]
        environment = os.environ | {"TFF_AD_CACHE": f"{self.folder / name}/cache"}
        with (self.folder / name / "terminal.txt").open("ab") as log:
            words = map(str, [*enter, "sh", "-ec", script, "sh", *command])
            self.running[name] = subprocess.Popen(list(words), env=environment, stdout=log, stderr=log)
        return self.running[name]

    def start_site(self, name: str) -> None:
        own = {kind: self.folder / name / kind for kind in ("kit", "data", "out")}
        self.start(name, [*self._traced(name), TFF_AD, "site", *as_flags(own | self._flags)])

    def start_training(self, out: str, settings: dict[str, Any], command: Sequence[object] = (TFF_AD,)) -> Any:
        own = {"engine": "sites", "kit": self.folder / COORDINATOR / "kit", "out": self.folder / COORDINATOR / out}
        return self.start(COORDINATOR, [*self._traced(COORDINATOR), *command, "train", *as_flags(own | settings)])

    def train(self, out: str, settings: dict[str, Any], command: Sequence[object] = (TFF_AD,)) -> Path:
        if self.start_training(out, settings, command).wait():
            raise subprocess.SubprocessError((self.folder / COORDINATOR / "terminal.txt").read_text()[-2000:])
        return self.folder / COORDINATOR / out

    def kill(self, name: str) -> None:
        process = self.running.pop(name)
        process.kill()
        process.wait()

    def set_link(self, name: str, state: str) -> None:
        shell(f"ip link set dev {name} {state}")

    def sent(self, name: str) -> list[dict[str, Any]]:
        return list(map(json.loads, (self.folder / name / "out/sent.jsonl").read_text().splitlines()))

    def _traced(self, name: str) -> list[str]:
        return [word.format(log=self.folder / name / "network.txt") for word in self.prefix]

    def _deal(self, files: pd.DataFrame) -> None:
        people = files.drop_duplicates("subject").sample(frac=1, random_state=0).sort_values("label", kind="stable")
        turn = files["subject"].map(pd.Series(np.arange(len(people)), people["subject"]))
        splits = np.array(["train", "test", "train", "train", "validation", "train", "test"])
        files = files.assign(
            site=np.array(self.names)[turn % len(self.names)],
            split=splits[turn // len(self.names) % len(splits)],
            subject=[f"{MARKER}{number:03d}" for number in turn],
            note=MARKER,
        )
        if "age" in files:
            files["age"] = files["age"].mask(turn == 0, MARKER_AGE)
        names = [f"{MARKER}{number:05d}{Path(path).suffix}" for number, path in enumerate(files["path"])]
        for site in self.names:
            (self.folder / site / "data").mkdir(parents=True)
        for source, site, name in zip(files["path"], files["site"], names, strict=True):
            shutil.copy(source, self.folder / site / "data" / name)
        files["path"] = names
        for site, own in files.groupby("site"):
            own.to_csv(self.folder / str(site) / "data/manifest.csv", index=False)
        files.assign(path=files["site"] + "/data/" + files["path"]).to_csv(self.folder / "all.csv", index=False)

    def _wire(self, name: str, number: int, delay: float) -> None:
        holder = subprocess.Popen(["unshare", "-n", "sh", "-c", "echo; exec cat"], stdin=-1, stdout=-1)
        self.callback(holder.communicate)
        holder.stdout.readline()  # type: ignore[union-attr]
        self._holders[name] = holder.pid
        if delay:
            self.enter_context(_delay_line(name, "inside", delay))
        else:
            shell(f"ip link add name {name} type veth peer name inside")
            self.callback(shell, f"ip link delete dev {name}")
        shell(f"ip link set dev {name} master hub up; ip link set dev inside netns {holder.pid}")
        inside = f"ip address add 192.0.2.{number}/24 dev inside; ip link set dev inside up"
        shell(f"nsenter -n -t {holder.pid} sh -ec '{inside}'")


@contextlib.contextmanager
def _delay_line(left: str, right: str, seconds: float) -> Any:
    """Two interfaces between which each packet is held. Not every kernel has netem."""
    ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]
    for end, name in zip(ends, (left, right), strict=True):
        fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH", name.encode(), _TAP_WITHOUT_HEADER))
        shell(f"ip link set dev {name} txqueuelen 20000")
    held: collections.deque[tuple[float, int, bytes]] = collections.deque()
    stop = threading.Event()

    def forward() -> None:
        while not stop.is_set():
            for end in select.select(ends, [], [], max(held[0][0] - time.monotonic(), 0) if held else 0.1)[0]:
                held.append((time.monotonic() + seconds, ends[end == ends[0]], os.read(end, 2048)))
            while held and held[0][0] <= time.monotonic():
                with contextlib.suppress(OSError):
                    os.write(*held.popleft()[1:])

    thread = threading.Thread(target=forward)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        for end in ends:
            os.close(end)
