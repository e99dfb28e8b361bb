"""`train --engine=sites`: the coordinator's run, which reads no data."""

import contextlib
import dataclasses
import hashlib
import secrets
from pathlib import Path
from typing import Any

from tff_ad.errors import UserError
from tff_ad.privacy.budget import Budget, refuse_large_delta
from tff_ad.runs.fitness import refuse_too_few_clients
from tff_ad.runs.participation import rounds_left
from tff_ad.runs.process_cache import RunCache
from tff_ad.runs.rounds import resumable, train_rounds
from tff_ad.runs.seen import record_nobody
from tff_ad.runs.served import TrainedModel, replayed
from tff_ad.runs.train import describe_run, publish
from tff_ad.settings import RunSettings, as_flags, class_names
from tff_ad.sites import census, scoring, tuning
from tff_ad.sites.blocks import describe_blocks, select_blocks
from tff_ad.sites.consortium import Consortium, Replies, RoundsSpentError, get_common_value, wrap_reply_errors
from tff_ad.sites.kits import Kit
from tff_ad.sites.messages import Message
from tff_ad.sites.procedures import ARRAYS
from tff_ad.sites.remote_clients import RemoteClients
from tff_ad.sites.terms import proposed
from tff_ad.storage.checkpoints import Checkpoints
from tff_ad.storage.files import write_json
from tff_ad.storage.history import History, read_history
from tff_ad.storage.run_folder import FORMAT_VERSION, SITES, RunFolder, claimed, read_versioned
from tff_ad.task import load_task, resolved, shortest_flags


def train_at_sites(settings: RunSettings, out: Path | str) -> dict[str, Any]:
    """As `tff_ad.train` does, with each site as a client."""
    settings = resolved(settings)
    folder = RunFolder(out)
    kit = Kit.load(settings.kit, of_coordinator=True)
    task = load_task(settings)
    refuse_too_few_clients(settings, len(kit.sites))
    selection = select_blocks(settings)
    has_begun = folder.record.is_file()
    if has_begun and folder.get_initial_format_version() < 3:
        raise UserError(
            f"--out={out} holds a run from before sites had fixed blocks of subjects, which cannot be continued "
            "safely. Choose another --out. If it has finished, report, export, predict and evaluate still open it."
        )
    folder.refuse_other_settings(settings)

    with contextlib.ExitStack() as stack:
        stack.enter_context(claimed(folder.path, folder.record, "run"))
        record = _load_record(folder, kit) if has_begun else _create_record(folder, kit, settings)

        def build_terms(keepers: tuple[str, ...]) -> Message:
            return Message({"terms": proposed(record["run"], kit, settings, task, list(keepers))})

        consortium = stack.enter_context(Consortium(kit, build_terms(kit.sites if has_begun else ()), settings.timeout))
        acceptances = consortium.open()
        consortium.terms = build_terms(kit.sites)
        if not has_begun:
            _validate_settings_are_used(settings, acceptances)
        plan = consortium.get_plan()
        data = consortium.call(census.describe_data)
        screening = [] if settings.dp_epsilon else consortium.call(tuning.compute_screening).get(ARRAYS, [])
        features = get_common_value(acceptances, "features")
        process = stack.enter_context(RunCache()).process(task, class_names(settings), features, settings, False)
        folder.write_settings(settings, hashlib.sha256(record["run"].encode()).hexdigest())
        if settings.dp_epsilon and not record.get("budget"):
            count = settings.dp_subjects or consortium.call(tuning.count_with_noise)["count"]
            refuse_large_delta(settings, round(count))
            record["budget"] = dataclasses.asdict(Budget.for_count(settings, settings.rounds or 0, count))
            write_json(folder.path / SITES, record)

        early_stopping = plan["tuning"]["early_stopping"]
        clients = RemoteClients(consortium, settings, process, record.get("budget"))
        checkpoints = Checkpoints(folder.path, process.initial_state(settings, len(kit.sites)))
        rows, state = resumable(read_history(folder.path), checkpoints, early_stopping)
        remaining = rounds_left(folder, settings, len(rows))
        with contextlib.closing(History(folder, rows)) as history:
            try:
                selected_round = train_rounds(clients, state, remaining, history, checkpoints, early_stopping)
            except RoundsSpentError:
                # A private round that was lost stays spent, so the run ends short of it.
                selected_round = len(history.rows)
                if selected_round < max(folder.finished_rounds(), 1):
                    raise
        weights = checkpoints.load_weights(selected_round)
        temperature = 1.0
        if plan["tuning"]["calibrate"]:
            temperature = consortium.call(tuning.fit_temperature, weights=weights)["temperature"]
        model = TrainedModel(
            settings=settings,
            task=task,
            classes=class_names(settings),
            network=process.model,
            weights=weights,
            temperature=temperature,
            synthetic=data["synthetic"],
            privacy=record.get("budget"),
            summed=replayed(screening, FORMAT_VERSION),
        )
        summary = {
            **describe_run(model, folder, history.rows, selected_round, plan["validation_subjects"]),
            **consortium.call(scoring.describe_test, temperature, weights=weights),
            **{"data": data, "people": [], "clients": {}, "fairness": None, "audit": None},
            "tuning": plan["tuning"],
            "sites": {"names": kit.sites, "masked": not settings.unmasked, "blocks": describe_blocks(selection)},
        }
        description = {name: getattr(model, name) for name in ("temperature", "synthetic", "privacy")}
        description |= {"format_version": FORMAT_VERSION, "kept_round": selected_round, "history": history.rows}
        consortium.ask("finish", Message(description, {"screening": screening}), weights)
        record_nobody(folder.path)
        publish(model, folder, summary, "train", shortest_flags(settings))
    return summary


def _create_record(folder: RunFolder, kit: Kit, settings: RunSettings) -> dict[str, Any]:
    """Writes the run's ID. A command that is repeated before the sites accept keeps it, and so their approvals."""
    path = folder.path / SITES
    request = hashlib.sha256(ascii([dataclasses.replace(settings, timeout=None), kit.sites]).encode()).hexdigest()
    if path.is_file() and read_versioned(path).get("request") == request:
        return read_versioned(path)
    record = {"format_version": FORMAT_VERSION, "run": secrets.token_hex(16), "sites": kit.sites, "request": request}
    write_json(path, record)
    return record


def _load_record(folder: RunFolder, kit: Kit) -> dict[str, Any]:
    if not (folder.path / SITES).is_file():
        raise UserError(f"{folder.path / SITES} is missing, so the sites cannot tell which run this is.")
    record = read_versioned(folder.path / SITES)
    if tuple(record["sites"]) != kit.sites:
        raise UserError(
            f"--out={folder.path} holds a run of {', '.join(record['sites'])}, and the kit now lists "
            f"{', '.join(kit.sites)}. A run keeps its sites, or a difference would reveal one. Choose another --out."
        )
    return record


def _validate_settings_are_used(settings: RunSettings, acceptances: Replies) -> None:
    for name, value in as_flags(dataclasses.asdict(settings)).items():
        is_unused = []
        for site, reply in acceptances.items():
            with wrap_reply_errors(site):
                is_unused.append(name in reply.header["idle"])
        if all(is_unused):
            raise UserError(f"--{name}={value} has no effect here, with these settings and the sites' data.")
