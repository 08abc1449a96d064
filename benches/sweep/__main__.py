"""Prints the table of benchmarks, and saves it as Markdown, JSON and SVG. `make bench` runs it."""

import argparse
import contextlib
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

from . import chart, interfaces, report
from .contest import Absent, Bench
from .sections import SECTIONS
from .work import MIB, bfloat16_values, memory

# Room for a call of 10,000 blocks of 32 KiB, and for five blocks of 64 MiB.
DATA_BYTES = 320 * MIB
QUICK_DATA_BYTES = 16 * MIB
INTERFACES = "Rust", "Python", "C"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benches.sweep", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (default: all)")
    add("--skip", action="append", default=[], metavar="SECTION", help="leave a section out")
    add("--case", default="", metavar="REGEX", help="only rows whose 'FEATURE, CASE' has a match")
    add("--interface", action="append", choices=INTERFACES, help="of the libraries, only this")
    add("--no-peers", action="store_true", help="run rewarm and the limits alone")
    add("--rounds", type=int, help="default: 3, or 1 with --quick")
    add("--quick", action="store_true", help="small data, to try the benchmark itself")
    add("--dir", type=Path, default=Path("/var/tmp"), help="on the drive to measure")
    add("--built", type=Path, default=Path("target/release"), help="cargo's release folder")
    add("--peers", action="append", default=[], metavar="DIR", help="more Python packages")
    add("--out", type=Path, default=Path("target/bench"), help="where the results are saved")
    options = parser.parse_args()
    if unknown := {*options.sections, *options.skip} - SECTIONS.keys():
        parser.error(f"no section is called {min(unknown)}: choose from {', '.join(SECTIONS)}")
    if options.rounds is None:
        options.rounds = 1 if options.quick else 3
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not options.dir.is_dir():
        parser.error(f"--dir: {options.dir} is no directory")
    if not (options.built / "examples/librust_side.so").exists():
        parser.error(f"{options.built} lacks examples/librust_side.so, which `make bench` builds")
    try:
        options.case = re.compile(options.case)
    except re.error as error:
        parser.error(f"--case: {error}")
    return options


def prepare(options: argparse.Namespace, root: Path) -> Bench:
    built, size_bytes = options.built.resolve(), QUICK_DATA_BYTES if options.quick else DATA_BYTES
    c_side = interfaces.build_c_side(built, root)
    openers = interfaces.openers(built, c_side)
    return Bench(
        root=root,
        data=bfloat16_values(size_bytes),
        out=memory(size_bytes),
        openers={name: openers[name] for name in options.interface or INTERFACES},
        c_side=c_side,
        rounds=options.rounds,
        cases=options.case,
        has_peers=not options.no_peers,
        is_quick=options.quick,
    )


def measure(bench: Bench, name: str) -> report.Section:
    bench.rows, began_at = [], time.monotonic()
    try:
        # The peers' logs stay out of the table.
        with contextlib.redirect_stdout(sys.stderr):
            SECTIONS[name].run(bench)
    except Absent as reason:
        bench.skipped[name] = str(reason)
    features = [row.feature for row in bench.rows]
    rows = sorted(bench.rows, key=lambda row: features.index(row.feature))
    seconds = time.monotonic() - began_at
    print(f"{seconds:5.1f} s  in all for {name}", file=sys.stderr)
    return report.Section(name, str(SECTIONS[name].__doc__), rows, seconds)


def save(out: Path, bench: Bench, sections: list[report.Section]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    parts = [*map(report.table, sections), report.summary(sections, bench.skipped)]
    (out / "table.md").write_text("\n".join(parts))
    facts = {"rounds": bench.rounds, "data_bytes": bench.data.nbytes, "skipped": bench.skipped}
    (out / "table.json").write_text(report.as_json(sections, **facts))
    (out / f"{sections[-1].name}.svg").write_text(chart.draw(sections[-1]))


def main() -> None:
    options, sections = parse(), []
    sys.path += options.peers
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A remote or an age limit from the environment would change what is measured.
    for name in [it for it in os.environ if it.startswith("REWARM_") and it != "REWARM_LOG"]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(prefix="rewarm-bench-", dir=options.dir) as root:
        bench = prepare(options, Path(root).resolve())
        for name in options.sections or SECTIONS:
            if name not in options.skip and (section := measure(bench, name)).rows:
                sections.append(section)
                print(report.table(section), flush=True)
                save(options.out, bench, sections)
    print(report.summary(sections, bench.skipped), end="")
    if not sections:
        sys.exit("No row was measured.")


if __name__ == "__main__":
    main()
