"""Times apex beside its peers: python -m benchmarks [PATTERN ...]"""

import argparse
import dataclasses
import json
import platform
import re
from pathlib import Path

import torch

from benchmarks import harness, lists, muon, norms, ops, optimizers, small_calls, training

SUITES = [optimizers, muon, lists, norms, ops, small_calls, training]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        default=["^(?!sweep)"],
        help="regular expressions that select cases (default: all but the sweeps)",
    )
    parser.add_argument(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"]
    )
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="peers to leave out")
    parser.add_argument("--list", action="store_true", help="print the cases' names and stop")
    parser.add_argument("--json", type=Path, default=Path("benchmarks/results/latest.json"))
    args = parser.parse_args()

    cases = [case for suite in SUITES for case in suite.cases(args.device)]
    cases = [case for case in cases if any(re.search(p, case.name) for p in args.patterns)]
    if not cases:
        parser.error("no case matches; --list prints their names")
    if args.list:
        print(*(case.name for case in cases), sep="\n")
        return

    bandwidth = harness.copy_bandwidth(args.device)
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    machine = torch.cuda.get_device_name() if args.device == "cuda" else cpu
    print(f"{machine}, torch {torch.__version__}, copy {bandwidth / 1e3:.0f} GB/s; times in µs")
    print(harness.HEADER)
    report = dict(machine=machine, torch=torch.__version__, bytes_per_us=bandwidth, results=[])
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for case in cases:
        result = harness.run(case, args.device, bandwidth, args.skip)
        print(harness.format_row(result), flush=True)
        report["results"].append({**dataclasses.asdict(result), "missed": result.missed})
        args.json.write_text(json.dumps(report, indent=1))
    print(
        f"{sum(r['missed'] for r in report['results'])} of {len(cases)} missed; saved {args.json}"
    )


main()
