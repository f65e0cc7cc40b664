#!/usr/bin/env python3
"""Time `trainer bench` and PyTorch on the same networks in one run, and print the ratios.

A ratio is PyTorch's figure over ours, so more is better. Each ROW is a pattern over the rows'
names, or GROUP/NETWORK/BATCH for a row that is not listed:

    compare.py --nets darknet/cfg 'gpu/*' 'memory/*' --jobs 8
    compare.py --nets darknet/cfg gpu/yolov3-tiny/7
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Group:
    """A kind of comparison, with its usual rows as NETWORK/BATCH."""

    mode: str
    rows: str
    ours: str = "--device gpu"
    theirs: str = ""
    figure: str = "ms_per_step"


GROUPS = {
    "gpu": Group(
        "amp-compile",
        "toy/32 yolov2-tiny-voc/64 yolov4-tiny/64 darknet19/64 yolo-fastest-1.1/64 "
        "yolov2-voc/64 yolov4/8",
    ),
    "portable": Group(
        "fp32",
        "yolov2-tiny-voc/64 yolov4-tiny/64 darknet19/64",
        ours="--device gpu --set kernels.portable=true",
    ),
    "forward": Group(
        "amp-compile",
        "yolov4-tiny/1 yolov4-tiny/64",
        ours="--device gpu --forward-only",
        theirs="--forward-only",
    ),
    "cpu": Group(
        "eager",
        "toy/32 yolov2-tiny-voc/8 yolov4-tiny/8 yolo-fastest-1.1/8",
        ours="--device cpu",
        theirs="--cpu",
    ),
    "memory": Group(
        "amp", "yolov2-tiny-voc/64 yolov4-tiny/64 darknet19/64 yolov2-voc/64", figure="peak_mib"
    ),
}
ROWS = [f"{name}/{row}" for name, group in GROUPS.items() for row in group.rows.split()]


class Row:
    def __init__(self, name: str, folders: list[Path]) -> None:
        parts = name.split("/")
        if len(parts) != 3 or parts[0] not in GROUPS:
            raise SystemExit(f"no row matches {name}; the rows are:\n" + "\n".join(ROWS))
        found = [path for folder in folders if (path := folder / f"{parts[1]}.cfg").is_file()]
        if not found:
            raise SystemExit(f"no folder given with --nets has {parts[1]}.cfg")
        self.name, self.group = name, GROUPS[parts[0]]
        self.arguments = [str(found[0]), "--batch", parts[2]]

    def start_theirs(self) -> subprocess.Popen[str]:
        command = [sys.executable, str(HERE / "torch_step.py"), *self.arguments, "--wait"]
        command += ["--modes", self.group.mode, *self.group.theirs.split()]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run_ours(self, trainer: Path) -> str:
        command = [str(trainer), "bench", *self.arguments, "--json", *self.group.ours.split()]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout

    def report(self, theirs: str, ours: str) -> bool:
        """Prints the row from the two programs' output, and says whether both gave a figure."""
        figure = self.group.figure
        peer, own = (json.loads(output or "{}").get(figure) for output in (theirs, ours))
        ratio = f"{peer / own:.2f}" if peer and own else "failed"
        cells = (f"{value:.3f}".removesuffix(".000") if value else "-" for value in (peer, own))
        print(f"| {self.name} | {self.group.mode} | {figure} |", *(f"{c} |" for c in cells), end="")
        print(f" {ratio} |", flush=True)
        return bool(peer and own)


def compare(rows: list[Row], trainer: Path) -> bool:
    """Lets the rows' PyTorch processes compile together, then times one program at a time."""
    peers = [row.start_theirs() for row in rows]
    for peer in peers:
        assert peer.stdout is not None
        peer.stdout.readline()
    results = [
        row.report(peer.communicate("\n")[0], row.run_ours(trainer))
        for row, peer in zip(rows, peers, strict=True)
    ]
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=["*"], metavar="ROW", help=", ".join(ROWS))
    parser.add_argument(
        "--nets", type=Path, action="append", required=True, help="a folder of .cfg files"
    )
    parser.add_argument("--trainer", type=Path, default=HERE.parent / "target/release/trainer")
    parser.add_argument("--jobs", type=int, default=1, help="PyTorch compilations at a time")
    args = parser.parse_args()
    if not args.trainer.is_file():
        parser.error(f"there is no {args.trainer}; run `cargo build --release`")
    matches = ([row for row in ROWS if fnmatch(row, wanted)] or [wanted] for wanted in args.rows)
    rows = [Row(name, args.nets) for names in matches for name in names]
    print("| Row | PyTorch mode | Figure | PyTorch | trainer | Ratio |\n|---|---|---|--:|--:|--:|")
    waves = (rows[first : first + args.jobs] for first in range(0, len(rows), args.jobs))
    sys.exit(not all([compare(wave, args.trainer.resolve()) for wave in waves]))


if __name__ == "__main__":
    main()
