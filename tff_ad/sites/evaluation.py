"""`evaluate --engine=sites`: the coordinator's side of testing a finished model where the data is."""

from pathlib import Path
from typing import Any

import numpy as np

from tff_ad.errors import UserError
from tff_ad.runs.seen import read_seen
from tff_ad.runs.served import read_screening
from tff_ad.settings import EvaluationSettings, RunSettings
from tff_ad.sites import census, scoring
from tff_ad.sites.consortium import Consortium
from tff_ad.sites.kits import Kit
from tff_ad.sites.messages import Message
from tff_ad.sites.terms import proposed
from tff_ad.storage.checkpoints import read_weights
from tff_ad.storage.files import replacing, write_json
from tff_ad.storage.run_folder import FORMAT_VERSION, SITES, RunFolder, read_summary, read_versioned
from tff_ad.task import load_task, resolved


def evaluate_at_sites(folder: RunFolder, choices: EvaluationSettings, out: Path | None) -> dict[str, Any]:
    """Tests the run in `folder` at the sites of `choices.kit`, writes the summary to any `out`, and returns it.

    Each site leaves out those whom it trained on, and files identical to any that a simulated run has seen.
    """
    trained = read_summary(folder.path)
    run_settings = folder.settings()
    if run_settings.keras_model:
        raise UserError(f"--run={folder.path} has your own --keras_model, and sites run only installed code.")
    settings = resolved(
        RunSettings(
            **{name: getattr(run_settings, name) for name in ("task", "model", "task_options", "age_bands")},
            **{name: getattr(choices, name) for name in ("engine", "kit", "site_figures")},
            classes=",".join(trained["data"]["classes"]),
        )
    )
    kit = Kit.load(settings.kit, of_coordinator=True)
    # A simulated run has no ID. Its weights' hash stands in, so that a site's approval outlasts a repeated command.
    record = {"run": trained["weights_sha256"][:32], "sites": []}
    if trained.get("sites"):
        if not (folder.path / SITES).is_file():
            raise UserError(f"--run={folder.path} has no {SITES}. Only the coordinator's directory of a run has one.")
        record = read_versioned(folder.path / SITES)
    new_sites = [site for site in kit.sites if site not in record["sites"]]
    if new_sites and not choices.disjoint_subjects:
        raise UserError(
            f"{', '.join(new_sites)} took no part in --run={folder.path}, and cannot recognise the subjects that it "
            "has seen. If none of those has data there, state that with --disjoint_subjects."
        )

    task = load_task(settings)
    has_screening = task.screening_features and not trained["privacy"]
    format_version, screening = read_screening(folder.path) if has_screening else (FORMAT_VERSION, [])
    parts = {
        "model": read_weights(folder.path, trained["kept_round"], trained["weights_sha256"]),
        "screening": screening,
        "seen": [np.frombuffer(read_seen(folder.path)["digests"].tobytes(), np.uint8)],
    }
    description = {name: trained[name] for name in ("temperature", "privacy", "rounds")}
    description |= {"synthetic": trained["data"]["synthetic"], "format_version": format_version}
    terms = proposed(record["run"], kit, settings, task, record["sites"])

    with Consortium(kit, Message({"terms": terms, "evaluate": description}, parts), choices.timeout) as consortium:
        summary = {
            "format_version": FORMAT_VERSION,
            "trained_on_synthetic": description["synthetic"],
            "trained_on_unknown_subjects": False,
            "disjoint_subjects_stated": bool(new_sites),
            "data": consortium.call(census.describe_data),
            # The temperature is already in the model that the sites have built.
            **consortium.call(scoring.describe_test, 1.0),
            "sites": {"names": kit.sites, "masked": True},
        }
        consortium.ask("finish", Message({}))
    if out:
        with replacing(out) as partial:
            partial.mkdir()
            write_json(partial / "summary.json", summary)
    return summary
