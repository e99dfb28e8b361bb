"""Runs the benchmarks named, or all of them, and prints a table for each."""

import argparse
import os
import tempfile
from pathlib import Path

from tff_ad.launchers.process import tune_process

_ON_REAL_DATA = (
    "command",
    "start_up",
    "study",
    "interfaces",
    "audio",
    "large",
    "growth",
    "ray",
    "subjects",
    "copies",
    "registration",
    "invariance",
    "transfer",
    "yardsticks",
    "detection",
    "noise",
    "whisper",
    "joined",
)


def main() -> None:
    tune_process()
    from tff_ad.execution.devices import HOST, choose_devices

    from . import (
        copies,
        error_rates,
        heads,
        interfaces,
        large_cohort,
        noise,
        placement,
        rounds,
        subjects,
        summed,
        throughput,
        whisper,
        whole_commands,
        yardsticks,
    )

    benchmarks = {"throughput": throughput.run} | {
        function.__name__: function
        for function in (
            *(throughput.engines, rounds.rules, rounds.bookkeeping, rounds.scale, rounds.memory),
            *(
                whole_commands.command,
                whole_commands.start_up,
                whole_commands.centralized,
                whole_commands.study,
                interfaces.interfaces,
                interfaces.pipelines,
                whole_commands.verbs,
                whole_commands.audio,
                large_cohort.large,
                large_cohort.growth,
            ),
            *(heads.registration, heads.invariance, heads.transfer, yardsticks.yardsticks),
            *(noise.detection, noise.noise, whisper.whisper, whisper.joined, copies.copies),
            *(placement.ray, placement.gpu, subjects.subjects, error_rates.error_rates, summed.summed_error_rates),
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(benchmarks))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.names or benchmarks:
        if name in _ON_REAL_DATA and "TFF_AD_TEST_DATA" not in os.environ:
            print(f"\n{name}: skipped, since TFF_AD_TEST_DATA does not name the real data")
            continue
        if name == "gpu" and choose_devices("auto") == [HOST]:
            print("\ngpu: skipped, since no GPU is usable")
            continue
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TFF_AD_CACHE"] = f"{folder}/cache"
            table = benchmarks[name](Path(folder), arguments.repeats)
        print(f"\n{name}: {benchmarks[name].__doc__}\n{table.round(2).to_string(na_rep='')}", flush=True)


if __name__ == "__main__":
    main()
