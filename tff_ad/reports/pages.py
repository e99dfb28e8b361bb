"""Writes report.html, the plots, and a study's tables in Markdown and LaTeX."""

import base64
import re
import shlex
from pathlib import Path

import pandas as pd

from tff_ad.errors import UserError
from tff_ad.reports import caveats, findings, formats, people
from tff_ad.reports.formats import Summary
from tff_ad.reports.plots import PLOT_NAMES, render
from tff_ad.reports.templating import filled
from tff_ad.storage.files import replacing
from tff_ad.storage.history import read_history
from tff_ad.storage.run_folder import RunFolder, read_summary


def report(folder: Path | str) -> Path:
    """Writes them again for a finished run or study, and returns the page's path."""
    folder = Path(folder)
    if not (
        (folder / "summary.json").is_file() and any((folder / name).is_file() for name in ("run.json", "study.json"))
    ):
        raise UserError(f"{folder} is not a finished run or study.")
    write_report(folder, read_summary(folder))
    return folder / "report.html"


def write_report(folder: Path, summary: Summary) -> None:
    if "rows" in summary:
        curves = {row["name"]: row["curves"] for row in summary["rows"] if row["curves"]}
        content = {
            "title": summary["title"] or summary["study"],
            "findings": findings.study_findings(summary),
            "caveats": findings.study_caveats(summary),
            "table": formats.study_table(summary),
            "method": findings.study_method(summary),
            "command": summary["command"],
        }
    else:
        rounds = pd.DataFrame(read_history(folder)[: summary["rounds"]], dtype=float)
        curves = {"": rounds.to_dict("list")} if len(rounds) else {}
        content = {
            "title": f"{summary['task']}: {summary['algorithm']} with the {summary['model']} model",
            "findings": findings.run_findings(summary) + findings.run_details(summary) + findings.device_line(summary),
            "caveats": caveats.result_caveats(summary),
            "table": formats.score_table(summary["test"]),
            "method": caveats.method_line(summary["test"]),
            "command": _command(RunFolder(folder), summary),
        }
    plots = {}
    plot_files = [f"{name}.{suffix}" for name in PLOT_NAMES for suffix in ("svg", "pdf")]
    with replacing(folder / "plots", owned_patterns=plot_files) as partial:
        partial.mkdir()
        for name, svg, pdf in render(summary, curves):
            (partial / f"{name}.svg").write_bytes(svg)
            (partial / f"{name}.pdf").write_bytes(pdf)
            plots[name] = base64.b64encode(svg).decode()
    content |= {
        "summary": summary,
        "people": people.origin_line(summary["data"]) + " " + people.separation_line(summary),
        "plots": plots,
        "first_table": formats.people_table(summary.get("people", [])),
        "groups": formats.group_table(summary["groups"]),
        "fairness": summary["fairness"] and caveats.fairness_line(summary),
        "confounds": caveats.confound_line(summary["data"]),
    }
    for name in ("report.html", "table.md", "table.tex") if "rows" in summary else ("report.html",):
        with replacing(folder / name, private=True) as partial:
            partial.write_bytes(filled(name, content))


def _command(run: RunFolder, summary: Summary) -> str:
    if run.command.is_file():
        return run.command.read_text("utf-8", "surrogateescape").strip()
    # Format 1 has only all the flags, into which an interrupted continuation has written its own rounds.
    planned = (summary["privacy"] or {}).get("steps", summary["rounds"])
    flags = re.sub(r"(?m)^--rounds=.*", f"--rounds={planned}", (run.path / "flags.cfg").read_text()).splitlines()
    return shlex.join(["tff-ad", "train", *flags, "--out=NEW"])
