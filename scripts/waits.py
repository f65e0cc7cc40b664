#!/usr/bin/env python3
"""Time what a user waits for, on data sets made of links to a few images.

A `share/` row is a command's images per second over its bound, which `trainer bench` measures in
the same run: the step, or decoding on all cores where that is slower. Only a GPU can reach it, as
a CPU must do both. A `wait/` row is a whole process. Each ROW is a pattern over the rows' names.
Run it twice, so that the kernels are cached:

    waits.py --net yolov4-tiny-bccd.cfg --data BCCD 'share/*'
    waits.py --net yolov4-tiny-bccd.cfg --data BCCD --images photos --count 500 --boxes 2000
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from fnmatch import fnmatch
from functools import cached_property, partial
from itertools import cycle
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TINY, BCCD, CLASSIFIER = (ROOT / f"cfg/{name}.toml" for name in ("tiny", "bccd", "classifier"))
Word = str | Path


class Bench:
    """Makes each input when a row first needs it, and runs commands in a scratch folder."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.net: Path = args.net.resolve()
        self.data: Path = args.data.resolve()

    def run(self, *words: Word) -> subprocess.CompletedProcess[str]:
        """Runs a command. Its results go to a file, as reading them here would take a core."""
        with (self.folder / "stdout").open("w") as out:
            command = [self.args.trainer.resolve(), *words]
            done = subprocess.run(
                command, cwd=self.folder, stdout=out, stderr=subprocess.PIPE, text=True
            )
        if done.returncode:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
        return done

    def figures(self, *words: Word) -> dict[str, float]:
        self.run(*words, "--json")
        return dict(json.loads((self.folder / "stdout").read_text()))

    @cached_property
    def images(self) -> list[Path]:
        """Copies, as links cannot cross file systems."""
        files = sorted((self.args.images or self.data).rglob("*"))
        images = [path for path in files if path.suffix.lower() in (".jpg", ".jpeg", ".png")]
        return [Path(shutil.copy(path, self.folder)) for path in images]

    @cached_property
    def large(self) -> Path:
        """Links to the images, each with a label file."""
        (folder := self.folder / "large").mkdir()
        place = partial(random.Random(1).uniform, 0.1, 0.9)
        boxes = range(self.args.boxes)
        labels = "".join(f"{at % 3} {place():.5} {place():.5} 0.15 0.2\n" for at in boxes)
        for at, image in zip(range(self.args.count), cycle(self.images)):
            os.link(image, folder / f"{at}{image.suffix}")
            (folder / f"{at}.txt").write_text(labels)
        return folder

    @cached_property
    def classes(self) -> Path:
        """Links to some of the images, in a folder for each class."""
        for at, image in zip(range(80), cycle(self.images)):
            (folder := self.folder / f"classes/{at % 2}").mkdir(parents=True, exist_ok=True)
            os.link(image, folder / f"{at}{image.suffix}")
        return self.folder / "classes"

    @cached_property
    def classifier(self) -> Path:
        self.run("train", CLASSIFIER, "--data", self.classes, "--out", "k", "--set=train.steps=2")
        return self.folder / "k"

    @cached_property
    def model(self) -> Path:
        """Trained enough to find what a real one does, as each box takes the host's time."""
        steps = f"--set=train.steps={self.args.steps}"
        self.run("train", self.net, "--data", self.data, "--out", "m", steps)
        return self.folder / "m"

    @cached_property
    def inference_bound(self) -> float:
        return self.bound(self.net, "--forward-only", "--images", self.large)

    def bound(self, *words: Word) -> float:
        figures = self.figures("bench", *words, "--time", str(round(300 * self.args.seconds)))
        return min(figures["images_per_s"], figures.get("decoded_per_s") or float("inf"))

    def train(self, config: Path, batch: int, data: Path | None, streams: bool = False) -> str:
        """Trains for about `seconds`."""
        words: list[Word] = [config, f"--set=train.batch={batch}"]
        bound = self.bound(*words, *(("--images", data) if data and streams else ()))
        words += ["--data", data] if data else []
        words += ["--set=data.cache_mib=0"] if streams else []
        words += [f"--set=train.steps={max(3, round(self.args.seconds * bound / batch))}"]
        return share(self.figures("train", *words)["images_per_s"], bound)

    def infer(self, *words: Word) -> str:
        rate = re.findall(r"(\d+) images/s", self.run(*words, "--json").stderr)[-1]
        return share(float(rate), self.inference_bound)

    def wait(self, *words: Word) -> str:
        before, start = os.times(), time.perf_counter()
        self.run(*words)
        seconds, busy = time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])
        return f"{seconds:.2f} s, with {busy:.2f} s on the cores"


def share(rate: float, bound: float) -> str:
    return f"{rate / bound:.0%}: {rate:,.0f} of {bound:,.0f} images/s"


ROWS: dict[str, Callable[[Bench], str]] = {
    "wait/help": lambda b: b.wait("--help"),
    "wait/check/small": lambda b: b.wait("check", b.net, "--data", b.data),
    "wait/check/large": lambda b: b.wait("check", b.net, "--data", b.large),
    "wait/check/again": lambda b: b.wait("check", b.net, "--data", b.large),
    "share/train/cached": lambda b: b.train(b.net, 64, b.data),
    "share/train/batch-8": lambda b: b.train(b.net, 8, b.data),
    "share/train/tiny.toml": lambda b: b.train(TINY, 32, None),
    "share/train/bccd.toml": lambda b: b.train(BCCD, 32, b.data),
    "share/train/streamed": lambda b: b.train(b.net, 64, b.large, streams=True),
    "share/detect": lambda b: b.infer("detect", b.model, b.large),
    "share/eval": lambda b: b.infer("eval", b.model, "--data", b.large, "--split", "all"),
    "wait/init/small": lambda b: b.wait("init", b.data),
    "wait/init/large": lambda b: b.wait("init", b.large),
    "wait/train/small": lambda b: b.wait("train", TINY),
    "wait/train/large": lambda b: b.wait("train", b.net, "--data", b.large, "--stop-after=1"),
    "wait/eval/small": lambda b: b.wait("eval", b.model),
    "wait/eval/large": lambda b: b.wait("eval", b.model, "--data", b.large, "--split", "all"),
    "wait/detect/small": lambda b: b.wait("detect", b.model, b.images[0]),
    "wait/detect/large": lambda b: b.wait("detect", b.model, b.large),
    "wait/classify/small": lambda b: b.wait("classify", b.classifier, b.images[0]),
    "wait/classify/large": lambda b: b.wait("classify", b.classifier, b.large),
    "wait/export": lambda b: b.wait("export", b.model, "--to", "model.onnx"),
    "kernels/tune/small": lambda b: b.wait("tune", TINY),
    "kernels/tune/large": lambda b: b.wait("tune", b.net, "--batch=64"),
    "kernels/selftest": lambda b: b.wait("selftest"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "rows", nargs="*", default=["share/*", "wait/*"], metavar="ROW", help=", ".join(ROWS)
    )
    parser.add_argument("--net", type=Path, required=True, help="a detector with three classes")
    parser.add_argument("--data", type=Path, required=True, help="a data set for it")
    parser.add_argument("--images", type=Path, help="for the large set [default: those of --data]")
    parser.add_argument("--count", type=int, default=10_000, help="the images in the large set")
    parser.add_argument("--boxes", type=int, default=15, help="the boxes in each of them")
    parser.add_argument("--steps", type=int, default=300, help="of the model that is run")
    parser.add_argument("--seconds", type=float, default=1.5, help="the length of a training")
    parser.add_argument("--trainer", type=Path, default=ROOT / "target/release/trainer")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        for name, row in ROWS.items():
            if any(fnmatch(name, wanted) for wanted in args.rows):
                print(f"{name:24}{row(bench)}", flush=True)


if __name__ == "__main__":
    main()
