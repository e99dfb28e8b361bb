"""The tables that commands print."""

import re
import textwrap

import rich.box
import rich.console
import rich.table

from tff_ad.reports.caveats import confound_line, data_caveats, fairness_line, method_line, result_caveats
from tff_ad.reports.escaping import escape_control_characters
from tff_ad.reports.findings import device_line, run_details, study_caveats, study_findings, study_method
from tff_ad.reports.formats import Summary, Table, format_count, score_table, study_table


def print_description(data: Summary) -> None:
    rows = [[name, *map(format_count, counts.values())] for name, counts in data["classes"].items()]
    known = ", ".join(data["columns"]) or "none of site, split, sex and age"
    lines = [f"The class without disease is {next(iter(data['classes']))}.", f"The data gives {known}."]
    table = Table(["Class", "Subjects", "Files", "Examples"], rows)
    _print(data["folder"], table, data_caveats(data), [*lines, confound_line(data)])


def print_result(title: str, summary: Summary) -> None:
    fairness = [fairness_line(summary)] if summary.get("fairness") else []
    details = run_details(summary) + device_line(summary)
    lines = [*details, *fairness, confound_line(summary["data"]), method_line(summary["test"])]
    _print(title, score_table(summary["test"]), result_caveats(summary), lines)


def print_study(folder: str, summary: Summary) -> None:
    lines = [*study_findings(summary), study_method(summary), f"Plots and details are in {folder}/report.html."]
    _print(summary["title"] or summary["study"], study_table(summary), study_caveats(summary), lines)


def _print(title: str, table: Table, caveats: list[str], lines: list[str]) -> None:
    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    table = Table(_escape_all(table.header), [_escape_all(row) for row in table.rows])
    console.print(escape_control_characters(title), style="bold", soft_wrap=True)
    for columns in _fitted(table, console.width):
        grid = rich.table.Table(*(rich.table.Column(c[0], overflow="fold") for c in columns), box=rich.box.SIMPLE_HEAD)
        for row in list(zip(*columns, strict=True))[1:]:
            grid.add_row(*row)
        console.print(grid)
    for caveat in _escape_all(caveats):
        console.print(f"! {caveat}", style="yellow")
    for line in _escape_all(lines):
        console.print(line)


def _escape_all(texts: list[str]) -> list[str]:
    return list(map(escape_control_characters, texts))


def _fitted(table: Table, width: int) -> list[list[list[str]]]:
    """The table's columns, in as many parts as it takes for no figure to be cut in two. Each part names the rows."""

    def fits(columns: list[list[str]]) -> bool:
        return sum(max(map(len, "\n".join(column).splitlines())) + 3 for column in columns) < width

    columns = [list(column) for column in zip(table.header, *table.rows, strict=True)]
    if fits(columns):
        return [columns]
    names = [textwrap.fill(name, 24) for name in columns[0]]
    parts = [[names]]
    for heading, *cells in columns[1:]:
        stacked = [textwrap.fill(heading, 16), *(re.sub(r" (?=\[)|(?<=[\];]) ", "\n", cell) for cell in cells)]
        if len(parts[-1]) > 1 and not fits([*parts[-1], stacked]):
            parts.append([names])
        parts[-1].append(stacked)
    return parts
