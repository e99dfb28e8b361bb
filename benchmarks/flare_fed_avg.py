"""FLARE's own FedAvg workflow at its defaults, on loopback, with tff-ad's training as each site's work.

`benchmarks.sites` runs it in a network namespace, as `python -m benchmarks.flare_fed_avg HOSPITALS ROUNDS`.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from nvflare.apis.executor import Executor
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_common.workflows.fedavg import FedAvg

_SITES, _ADMIN = ("site0", "site1", "site2"), "admin@example.org"
# FLARE would aim a socket at a private address to learn its own. Every process that it starts reads this first.
_QUIET = 'from nvflare.private.fed import authenticator\nauthenticator._get_client_ip = lambda: "127.0.0.1"\n'


class Workflow(FedAvg):
    """Only notes when each round begins."""

    def send_model(self, *arguments: Any, **keywords: Any) -> Any:
        with Path(os.environ["HOSPITALS"], "flare-rounds.txt").open("a") as log:
            print(time.time(), file=log)
        return super().send_model(*arguments, **keywords)


class Training(Executor):
    """Stays loaded between rounds, as a tff-ad site does."""

    _process: Any = None

    def execute(self, task_name: str, shareable: Any, fl_ctx: Any, abort_signal: Any) -> Any:
        if not self._process:
            self._load(fl_ctx.get_identity_name())
        weights = self._state.global_model_weights
        if len(given := FLModelUtils.from_shareable(shareable).params["trainable"]) > 1:
            weights = weights._replace(trainable=np.float32(given))
        state, _ = self._process.engine.next(self._state._replace(global_model_weights=weights), self._datasets)
        return FLModelUtils.to_shareable(FLModel(params={"trainable": state.global_model_weights.trainable}))

    def _load(self, site: str) -> None:
        from tff_ad.launchers.process import tune_process

        with contextlib.suppress(AttributeError):
            tune_process()
        from tff_ad.runs.client_datasets import ClientDatasets
        from tff_ad.runs.federation import Federation
        from tff_ad.runs.participation import participation_in
        from tff_ad.runs.process_cache import RunCache, feature_shapes
        from tff_ad.task import load_task, resolved, run_settings

        data = f"{os.environ['HOSPITALS']}/{site}/data"
        settings = resolved(run_settings("mri", "paper", data=data, labels="binary", clients=1, local_epochs=1))
        task, self._cache = load_task(settings), RunCache()
        cohort = self._cache.cohort(task, settings)
        federation = Federation.divide(cohort, settings)
        self._process = self._cache.process(task, cohort.classes, feature_shapes(cohort), settings, streams=False)
        self._state, clients = (
            self._process.initial_state(settings),
            participation_in(federation, settings).participants,
        )
        datasets = ClientDatasets(task, federation, settings, False)
        self._datasets = datasets.of_round(clients, self._process.model.features_spec, 1)


def _provision(folder: Path) -> Path:
    parties = [{"name": "localhost", "type": "server", "org": "hub", "fed_learn_port": 18002}]
    parties += [{"name": _ADMIN, "type": "admin", "org": "hub", "role": "project_admin"}]
    parties += [{"name": site, "type": "client", "org": site} for site in _SITES]
    builders = [
        "workspace.WorkspaceBuilder",
        "static_file.StaticFileBuilder",
        "cert.CertBuilder",
        "signature.SignatureBuilder",
    ]
    project = {"api_version": 3, "name": "peer", "description": "", "participants": parties}
    project["builders"] = [{"path": f"nvflare.lighter.impl.{builder}"} for builder in builders]
    (folder / "project.yml").write_text(json.dumps(project))
    nvflare = Path(sys.executable).with_name("nvflare")
    subprocess.run([nvflare, "provision", "-p", folder / "project.yml", "-w", folder], check=True, stdout=sys.stderr)
    kits = folder / "peer/prod_00"
    for name in ("localhost", *_SITES):
        resources = json.loads((kits / name / "local/resources.json.default").read_text())
        resources["class_allow_list"] += [f"{__spec__.name}.{kind.__name__}" for kind in (Workflow, Training)]
        (kits / name / "local/resources.json").write_text(json.dumps(resources))
    return kits


def _write_job(job: Path, rounds: int) -> None:
    arguments = {"num_clients": len(_SITES), "num_rounds": rounds, "persistor_id": "", "model": {"trainable": [0.0]}}
    files = {
        "meta.json": {"name": "fedavg", "deploy_map": {"app": ["@ALL"]}, "min_clients": len(_SITES)},
        "app/config/config_fed_server.json": {
            "workflows": [{"id": "fedavg", "path": f"{__spec__.name}.Workflow", "args": arguments}]
        },
        "app/config/config_fed_client.json": {
            "executors": [{"tasks": ["train"], "executor": {"path": f"{__spec__.name}.Training", "args": {}}}]
        },
    }
    (job / "app/config").mkdir(parents=True)
    for name, content in files.items():
        (job / name).write_text(json.dumps({"format_version": 2, **content}))


def main(hospitals: Path, rounds: int) -> None:
    folder = hospitals / "flare"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(_QUIET)
    exec(_QUIET)
    from nvflare.fuel.flare_api.flare_api import new_secure_session

    path = os.pathsep.join([str(folder), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    os.environ.update(PYTHONPATH=path, HOSPITALS=str(hospitals), HOME=str(folder), TMPDIR=str(folder))
    kits = _provision(folder)
    _write_job(folder / "job", rounds + 1)
    try:
        for name in ("localhost", *_SITES):
            kind, own = ("client", [f"uid={name}", f"org={name}"]) if name in _SITES else ("server", ["org=hub"])
            (kits / name / "transfer").mkdir(exist_ok=True)
            program = [sys.executable, "-m", f"nvflare.private.fed.app.{kind}.{kind}_train", "-m", str(kits / name)]
            options = ["-s", f"fed_{kind}.json", "--set", "secure_train=true", "config_folder=config", *own]
            subprocess.Popen([*program, *options], stdout=sys.stderr)
        session = new_secure_session(_ADMIN, str(kits / _ADMIN), timeout=120)
        session.monitor_job(session.submit_job(str(folder / "job")), timeout=60 + 15 * rounds)
    finally:
        for process in psutil.Process().children(recursive=True):
            process.kill()
    print(f"{np.median(np.diff(np.loadtxt(hospitals / 'flare-rounds.txt'))[1:]):.3f}", flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
