"""The verdicts of the confound checks in words, each with the statistic that decided it."""

from tff_ad.reports.formats import Summary, format_count

_ASSOCIATED = "differs between patients and controls"


def describe_confounded(checks: Summary) -> list[str]:
    """Returns the caveats for those of `checks`, by confound, that found an association with the label."""
    causes: list[str] = []
    symptoms: list[str] = []
    for name, check in checks.items():
        if check.get("predicts"):
            findings = symptoms if check.get("may_be_a_symptom") else causes
            findings.append(f"{name} alone {_ASSOCIATED} ({_format_test(check, is_significant=True)})")
    lines = []
    if causes:
        lines.append(f"CONFOUNDED: {'; '.join(causes)}. A model can score on this data without detecting disease.")
    if symptoms:
        lines.append(
            f"Note that {'; '.join(symptoms)}. That can be a symptom, or come from how people were recorded. "
            "A model shows more only if it beats that baseline."
        )
    return lines


def describe_lost_files(losses: Summary) -> list[str]:
    """Returns a caveat for each grouping in a summary's `losses`."""
    lines = []
    for grouping, loss in losses.items():
        counts = ", ".join(
            f"{name} {format_count(files['lost'])} of {format_count(files['listed'])}"
            for name, files in loss["files"].items()
        )
        if loss["uneven"]:
            test = _format_test({"test": "Kruskal-Wallis test", **loss}, is_significant=True)
            lines.append(
                f"CONFOUNDED: unusable files fall unevenly by {grouping} ({counts}; {test}), so those left are not a "
                "fair sample."
            )
        else:
            lines.append(f"Unusable files by {grouping}: {counts}.")
    return lines


def describe_checks(checks: Summary) -> str:
    """Returns a sentence on each of `checks`, by confound, and lists those that could not be made."""
    sentences = [f"{name}: {_format_verdict(check)}." for name, check in checks.items() if "auc" in check]
    if sentences:
        sentences.insert(0, "Confound check of each alone.")
    unchecked = ", ".join(f"{name} ({check['not_checkable']})" for name, check in checks.items() if "auc" not in check)
    if unchecked:
        sentences.append(f"Confounds not checkable: {unchecked}.")
    return " ".join(sentences)


def _format_verdict(check: Summary) -> str:
    if check.get("is_constant"):
        return "no effect (the same value for every subject)"
    evidence = _format_test(check, bool(check["predicts"]))
    if check["predicts"]:
        return f"{_ASSOCIATED} ({evidence}); as a predictor, AUC {_format_auc(check)}"
    is_ruled_out = check["verdict"] == "ruled out"
    evidence += f"; AUC {_format_auc(check)}"
    if check.get("auc_bound") is not None:
        bound, limit = _format_distinctly(check["auc_bound"], check["auc_limit"])
        evidence += f"; its bound {bound} {'<' if is_ruled_out else '>='} {limit}"
    return f"{'no strong effect' if is_ruled_out else 'not shown either way'} ({evidence})"


def _format_test(check: Summary, is_significant: bool) -> str:
    """A site may have withheld the p-value, and formats 1 and 2 stored neither it nor the level."""
    relation = "<" if is_significant else ">="
    name = f"{check['test']}: " if is_significant and check.get("test") else ""
    if check.get("significance_level") is None:
        return f"{name}p {relation} the significance level, value not recorded"
    if check.get("p_value") is None:
        return f"{name}p {relation} {check['significance_level']:.2g}, value withheld"
    p_value, level = _format_distinctly(check["p_value"], check["significance_level"])
    return f"{name}p = {p_value} {relation} {level}"


def _format_distinctly(value: float, threshold: float) -> tuple[str, str]:
    """Returns both with two significant digits, or as many more as show that they differ."""
    digits = next((count for count in range(2, 17) if f"{value:.{count}g}" != f"{threshold:.{count}g}"), 2)
    return f"{value:.{digits}g}", f"{threshold:.{digits}g}"


def _format_auc(check: Summary) -> str:
    if check["auc"] is None:
        return "withheld"
    return f"{check['auc']:.2f}" + (" [{:.2f}, {:.2f}]".format(*check["interval"]) if check["interval"] else "")
