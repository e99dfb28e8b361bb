"""The model card, which travels with an exported model and so names no patient and no file."""

from tff_ad.reports import caveats, findings, formats, people
from tff_ad.reports.formats import Summary, Table
from tff_ad.reports.templating import filled
from tff_ad.settings import RunSettings
from tff_ad.user_code import without_path

CARD = "MODEL_CARD.md"


def model_card(summary: Summary, settings: RunSettings) -> bytes:
    """A private model's card has no figure from the data, since the budget does not cover any."""
    data = summary["data"]
    content = {
        "settings": settings,
        "registers": settings.task_options.get("register"),
        "classes": list(data["classes"]),
        "synthetic": data["synthetic"],
        "origin": people.origin_line(data),
        "whole": settings.split == "subject" and data["subject_origin"] != "unknown",
        **{name: summary[name] for name in ("rounds", "privacy", "versions", "weights_sha256")},
        "algorithm": without_path(settings.algorithm),
        "pretrained": summary.get("pretrained"),
        "sites": len(summary["sites"]["names"]) if "sites" in summary else 0,
        "unsound": caveats.UNSOUND_PRIVACY,
    }
    return filled(CARD, content if summary["privacy"] else content | _figures(summary))


def _figures(summary: Summary) -> Summary:
    data = summary["data"]
    withheld = f"The run's report has {len(data['notes'])} more note(s) on the data, which may name files."
    unnamed = data | {"notes": [withheld] if data["notes"] else [], "subject_doubt": ""}
    # The figures of a very small group are as good as its members' results.
    groups = {
        column: found | {"groups": {name: g for name, g in found["groups"].items() if not g["too_small_to_judge"]}}
        for column, found in summary["groups"].items()
    }
    sizes = [
        [name, *(formats.format_count(own[kind]) for kind in ("subjects", "files"))]
        for name, own in data["classes"].items()
    ]
    return {
        "caveats": caveats.result_caveats(summary | {"data": unnamed}),
        "sizes": Table(["Class", "Subjects", "Files"], sizes),
        "family": data["family"],
        "clients": len(summary["clients"]),
        "findings": findings.run_findings(summary) + findings.run_details(summary),
        "scores": formats.score_table(summary["test"]),
        "method": caveats.method_line(summary["test"]),
        "groups": formats.group_table(groups),
        "confounds": caveats.confound_line(data),
    }
