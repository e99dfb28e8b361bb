"""Three sites in this process, a coordinator that can deviate from the protocol, and cohorts for both."""

import collections
import contextlib
import dataclasses
import json
import re
import secrets
import shutil
import socket
import threading
from unittest import mock

import numpy as np
import pandas as pd
import tensorflow as tf
import tree

from tff_ad import Checked, Prepared, Task, TaskSpec, UserError, run_settings, setting, train
from tff_ad.runs.process_cache import RunCache
from tff_ad.settings import DataSettings, ProvisionSettings
from tff_ad.sites.kits import Kit
from tff_ad.sites.messages import Message
from tff_ad.sites.provision import provision
from tff_ad.sites.secure_aggregation import add_masked, decode_arrays
from tff_ad.sites.site import Site
from tff_ad.sites.summaries import get_server_inputs
from tff_ad.sites.terms import proposed
from tff_ad.sites.transport import Received
from tff_ad.task import load_task, resolved, task_specs

NAMES = ("east", "north", "west")
CLASSES = "Non_Demented,disease"
# In the name of every file and subject.
MARKER = "Zq7marker"


@dataclasses.dataclass(frozen=True, kw_only=True)
class VectorOptions(Checked):
    max_level: float = setting(100.0, "A file whose first number is higher is unusable.")


class VectorTask(Task):
    """A file holds three numbers, so that a session starts in milliseconds."""

    suffixes = frozenset({".npy"})

    def load(self, path, detail=""):
        vector = np.load(path)
        if vector[0] > self.options.max_level:
            raise UserError("its level is too high")
        return vector

    def prepare(self, raw):
        return Prepared({"features": raw[None]}, {"level": raw[:1]})

    def build_model(self, classes):
        return tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(classes, "softmax")])


VECTOR_TASK = TaskSpec(VectorTask, {"default": {"learning_rate": 0.05}}, VectorOptions)


def get_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def write_kits(directory, names=NAMES, **settings):
    provision(ProvisionSettings(**{"coordinator": get_free_address(), "sites": ",".join(names), **settings}), directory)
    return directory


def edit_kit(kit, **values):
    text = (kit / "kit.toml").read_text()
    for name, value in values.items():
        if isinstance(value, dict):
            line = f"{name} = {{ {', '.join(f'{key} = {json.dumps(item)}' for key, item in value.items())} }}"
        else:
            line = f"# {name} = 8" if value is None else f"{name} = {json.dumps(value)}"
        text = re.sub(rf"(?m)^(# )?{name} = .*", line, text)
    (kit / "kit.toml").write_text(text)


def write_manifests(files, directory):
    """Writes a manifest for each site of `files`, and all.csv for a simulation."""
    for site, rows in files.groupby("site"):
        rows.drop(columns="site").to_csv(directory / site / "manifest.csv", index=False)
    files.assign(path=files["site"] + "/" + files["path"]).to_csv(directory / "all.csv", index=False)


def write_mri_sites(synthetic_mri_directory, directory):
    """Sites of unequal size, with a split of their own."""
    files = pd.read_csv(synthetic_mri_directory / "manifest.csv").groupby("subject").head(3)
    subject_index = files["subject"].factorize()[0]
    files["site"] = np.array(NAMES)[np.array([0, 1, 0, 2, 2, 2, 1])[subject_index % 7]]
    files["split"] = np.array(["train", "test", "train", "validation", "test"])[subject_index % 5]
    files["subject"] = [f"{MARKER}{index:03d}" for index in subject_index]
    names = [f"{MARKER}{index:04d}.png" for index in range(len(files))]
    for site, source, name in zip(files["site"], files["path"], names, strict=True):
        (directory / site).mkdir(parents=True, exist_ok=True)
        shutil.copy(synthetic_mri_directory / source, directory / site / name)
    write_manifests(files.assign(path=names), directory)


def write_vector_sites(directory, sizes=(70, 60, 80), labels=("CN", "AD"), probabilities=None, seed=0):
    """Synthetic subjects of one file each, without a split. Returns the manifest of all sites."""
    generator = np.random.default_rng(seed)
    count = sum(sizes)
    targets = generator.choice(len(labels), count, p=probabilities)
    files = pd.DataFrame({"site": np.repeat(NAMES, sizes), "label": np.array(labels)[targets]})
    files["subject"] = [f"{MARKER}{index:03d}" for index in range(count)]
    files["path"] = files["subject"] + ".npy"
    files["sex"] = generator.choice(["female", "male"], count)
    files["age"] = generator.integers(58, 85, count)
    for row, target in zip(files.itertuples(), targets, strict=True):
        (directory / row.site).mkdir(parents=True, exist_ok=True)
        np.save(directory / row.site / row.path, np.float32(generator.normal((0, 1.5 * (target > 0) - 0.7, 0))))
    write_manifests(files, directory)
    return files


class Hospitals(contextlib.ExitStack):
    """Sites that serve `directory`/data. They are called directly, unless `start_serving` connects them over gRPC.

    `on_request` is called with a site's name and each request that it is about to answer.
    """

    def __init__(self, directory, task="vectors", model="default", classes="CN,AD", key_seed=0, **data_settings):
        super().__init__()
        self.enter_context(mock.patch.dict(task_specs(), vectors=VECTOR_TASK))
        self.directory = directory
        self.kits = directory / "kits"
        if not self.kits.exists():
            write_kits(self.kits)
        self.settings = {"task": task, "model": model, "classes": classes}
        self.on_request = lambda name, payload: None
        self.sites = {}
        self.replies = []
        self._data_settings = data_settings
        self._uses_grpc = False
        # The sites take turns and share their compiled processes, which spares two compilations in three.
        self._lock = threading.Lock()
        self._run_cache = self.enter_context(RunCache())
        for name in NAMES:
            self.restart(name)
        # The first site's key fixes the blocks, which would otherwise differ from test run to test run.
        self.sites[NAMES[0]].resources.keystore._update(consortium_key=f"{key_seed:064x}")

    def restart(self, name, **changes):
        data = str(self.directory / "data" / name)
        settings = DataSettings(**{"task": self.settings["task"], "data": data, **self._data_settings, **changes})
        site = self.sites[name] = Site(self.kits / name, settings, self.directory / name)
        site.resources.run_cache = self._run_cache
        reply_to = site.reply_to

        def reply_in_turn(payload):
            with self._lock:
                self.on_request(name, payload)
                self.replies.append(reply_to(payload))
                return self.replies[-1]

        site.reply_to = reply_in_turn

    def start_serving(self):
        self._uses_grpc = True
        for site in self.sites.values():
            stop = threading.Event()
            threading.Thread(target=site.serve, args=(stop,), daemon=True).start()
            self.callback(stop.set)

    def connect(self):
        """Returns a context in which the product's coordinator reaches these sites."""
        if self._uses_grpc:
            return contextlib.nullcontext()
        transport = DirectTransport(self)
        return mock.patch.multiple(
            "tff_ad.sites.consortium", CoordinatorTransport=lambda kit: transport, time=transport
        )

    def build_settings(self, **flags):
        return run_settings(
            **{"rounds": 3, "engine": "sites", "kit": str(self.kits / "coordinator"), **self.settings, **flags}
        )

    def train(self, out, **flags):
        with self.connect():
            return train(self.build_settings(**flags), self.directory / out)

    def simulate(self, out, **flags):
        data = {"data": str(self.directory / "data/all.csv"), "partition": "site", **self._data_settings}
        settings = run_settings(self.settings["task"], self.settings["model"], **{"rounds": 3, **data, **flags})
        return train(settings, self.directory / out)

    def get_record_directory(self, name, out):
        run_id = json.loads((self.directory / out / "sites.json").read_text())["run"]
        return self.directory / name / "runs" / run_id

    def read_splits(self, run_id):
        """Returns the split of every site's subjects in a run, indexed by subject."""
        tables = [pd.read_csv(self.directory / name / "runs" / run_id / "split.csv") for name in NAMES]
        return pd.concat(tables).groupby("subject")["split"].first()

    @contextlib.contextmanager
    def override_policy(self, names=NAMES, **policy):
        texts = {name: (self.kits / name / "kit.toml").read_text() for name in names}
        for name in names:
            edit_kit(self.kits / name, **policy)
        try:
            yield
        finally:
            for name, text in texts.items():
                (self.kits / name / "kit.toml").write_text(text)


class DirectTransport:
    """Stands in for `CoordinatorTransport`, with the heartbeats and the retries of `Site.serve`.

    It is also the coordinator's clock, which advances only while no site replies.
    """

    def __init__(self, hospitals):
        self._hospitals = hospitals
        self._inbox = collections.deque()
        self._unanswered = {}
        self._seconds = 0

    def monotonic(self):
        return self._seconds

    def send(self, site, payload):
        self._unanswered.pop(site, None)
        if reply := self._hospitals.sites[site].reply_to(payload):
            self._inbox.append(Received(site, 0, reply))
        else:
            self._unanswered[site] = payload

    def receive(self, timeout_seconds):
        if not self._inbox:
            self._seconds += timeout_seconds
            for name, payload in list(self._unanswered.items()):
                self.send(name, payload)
            for name, site in self._hospitals.sites.items():
                self._inbox.append(Received(name, 0, Message({"pending_approval": site.pending_approval}).encode()))
        return self._inbox.popleft()

    def close(self):
        pass


class ManualCoordinator:
    """Sends single requests to any of the `hospitals`' sites, in any order."""

    def __init__(self, hospitals):
        self.hospitals = hospitals
        self.payloads = []
        self.session = ""
        self.number = 0

    def build_terms(self, run_id=None, **flags):
        settings = resolved(self.hospitals.build_settings(**flags))
        kit = Kit.load(self.hospitals.kits / "coordinator", True)
        return proposed(run_id or secrets.token_hex(16), kit, settings, load_task(settings), [])

    def send(self, verb, header=None, parts=None, receivers=NAMES, repeats_number=False):
        self.number += not repeats_number
        stamp = {"session": self.session, "number": self.number, "verb": verb}
        self.payloads.append(Message({**(header or {}), **stamp}, parts or {}).encode())
        replies = {name: self.hospitals.sites[name].reply_to(self.payloads[-1]) for name in receivers}
        return {name: Message.decode(reply) if reply else Message({}) for name, reply in replies.items()}

    def send_open(self, terms):
        self.session = secrets.token_hex(16)
        self.number = 0
        return self.send("open", {"terms": terms})

    def open_session(self, terms, receivers=NAMES):
        """Shakes hands and plans, up to any refusal. Only the `receivers` get the last request of the handshake."""
        replies = self.send_open(terms)
        for verb, name, key in (("agree", "offer", "offers"), ("start", "envelopes", "envelopes")):
            if not all(name in reply.header for reply in replies.values()):
                return replies
            header = {key: {site: reply.header[name] for site, reply in replies.items()}}
            replies = self.send(verb, header, receivers=receivers if verb == "start" else NAMES)
        return replies if get_refusals(replies) or len(receivers) < len(NAMES) else self.call("plan_releases")

    def call(self, procedure, *arguments, parts=None, last_step=None, last_receivers=NAMES):
        """Relays the sums of a procedure. The total of `last_step` is the last, and goes to `last_receivers` alone."""
        replies = self.send("call", {"procedure": procedure, "arguments": arguments}, parts)
        step = 0
        while (total := add_if_possible(replies)) is not None:
            if step == last_step:
                return self.send("total", parts={"total": [total]}, receivers=last_receivers)
            replies = self.send("total", parts={"total": [total]})
            step += 1
        return replies

    def get_job(self, name=NAMES[0]):
        return self.hospitals.sites[name]._session._job

    def build_round(self, job, number=1, shift=0.0):
        """Returns the parts of the request for a round, with the initial weights of `job` plus `shift`."""
        _, memory, aggregator = get_server_inputs(job._state)
        weights = [np.float32(vector + shift) for vector in job._state.global_model_weights]
        return {"server": tree.flatten((np.int64(number), memory, aggregator)), "weights": weights}


def get_refusals(replies):
    return {name: reply.header["refusal"] for name, reply in replies.items() if "refusal" in reply.header}


def add_if_possible(replies):
    """Returns the sum of masked `replies`, or None unless every site sent one and the masks cancel."""
    masked = [reply.parts["masked"][0] for reply in replies.values() if "masked" in reply.parts]
    if len(masked) < len(NAMES) or len({words.size for words in masked}) > 1:
        return None
    return add_masked(masked)


def unmask_update(replies):
    """Returns the longest array of a round's sum, or None if it cannot be unmasked."""
    words = add_if_possible(replies)
    return None if words is None else max(decode_arrays(words, replies[NAMES[0]].header["layout"]), key=np.size)
