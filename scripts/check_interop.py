"""Checks that OpenCV and ONNX Runtime compute from our exported files what `trainer` computes.

Usage: python3 scripts/check_interop.py TRAINER_BINARY

The networks are the golden cases, and a few TOML ones with random weights that cover the layer
options those leave out. Images have the network's size, so resizing plays no part.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

Array = NDArray[np.float32]

GOLDEN = Path(__file__).resolve().parent.parent / "tests" / "golden"
OPENCV_TOLERANCE = 1e-3
ONNX_TOLERANCE = 1e-4
THRESHOLD = 0.1
# OpenCV always runs this NMS inside a region head.
OPENCV_REGION_NMS = 0.4

# Each is trained for a few steps on a golden case's data: the layers, and whether OpenCV has them.
NETWORKS = {
    "defaults": (
        "yolo-mse",
        True,
        """{type="conv", filters=6, stride=2}, {type="dropout"}, {type="conv", filters=7},
        {type="maxpool", size=3}, {type="conv"},
        {type="yolo", anchors=[9, 7, 20, 14], initial_objectness=0.5}""",
    ),
    "awkward": (
        "yolo-mse",
        False,
        """{type="conv", filters=9, size=4, padding=1, stride=3},
        {type="conv", filters=5, size=5, dilation=2}, {type="shortcut", from=0},
        {type="conv", filters=18}, {type="shortcut", from=-2, activation="mish"},
        {type="maxpool", size=3, padding=0}, {type="upsample", stride=3, scale=0.5},
        {type="reorg", stride=3}, {type="route", layers=[-1, 5], groups=3, group_id=2},
        {type="conv"},
        {type="region", anchors=[1, 2, 3, 2], softmax=false, initial_objectness=0.5}""",
    ),
    "residual": (
        "classifier",
        False,
        """{type="conv", filters=5}, {type="conv", filters=9, stride=2}, {type="shortcut", from=0},
        {type="connected"}, {type="softmax"}""",
    ),
    "connected": (
        "classifier",
        False,
        """{type="conv", filters=3, stride=4}, {type="connected", outputs=7, batch_norm=true},
        {type="connected"}, {type="softmax", temperature=2}""",
    ),
}


@dataclass
class Case:
    name: str
    # The arguments that name the model.
    model: list[str]
    data: Path
    fits_opencv: bool


def trainer(*arguments: object) -> str:
    command = [sys.argv[1], *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def golden_case(folder: Path) -> Case:
    model = [folder / "net.cfg", "--weights", folder / "before.weights"]
    model += ["--names", folder / "x.names"]
    has_dilation = "dilation" in (folder / "net.cfg").read_text()
    return Case(folder.name, list(map(str, model)), folder, not has_dilation)


def trained_case(name: str, scratch: Path) -> Case:
    data, fits_opencv, layers = NETWORKS[name]
    config, run = scratch / f"{name}.toml", scratch / name
    width = 32 if data == "classifier" else 64
    config.write_text(
        f"layers = [{layers}]\nnet = {{width={width}, height=32}}\ntrain = {{steps=3, batch=4}}"
    )
    trainer("train", config, "--data", GOLDEN / data / "x.data", "--out", run)
    return Case(name, [str(run)], GOLDEN / data, fits_opencv)


def ours(case: Case, images: list[Path], is_classifier: bool, nms: float = 1) -> list[Array]:
    """Per image: its class probabilities, or a row of class, score and box per detection."""
    common = [*case.model, *images, "--json", "--set", "kernels.precision=f32"]
    if is_classifier:
        lines = map(json.loads, trainer("classify", *common).splitlines())
        ranked = [sorted(line["top"], key=lambda found: found["class"]) for line in lines]
        return [np.array([found["score"] for found in image], np.float32) for image in ranked]
    text = trainer("detect", *common, "--threshold", THRESHOLD, "--nms", nms)
    keys = ["class", "score", "x", "y", "w", "h"]
    found = [json.loads(line)["detections"] for line in text.splitlines()]
    return [np.array([[one[key] for key in keys] for one in image], np.float32) for image in found]


def detection_error(expected: Array, boxes: Array, scores: Array) -> float:
    """The worst distance from a detection on either side to its nearest on the other."""

    def rows(least: float) -> Array:
        box, kind = np.nonzero(scores > least)
        return np.column_stack([kind, scores[box, kind], boxes[box]]).astype(np.float32)

    def worst(these: Array, those: Array) -> float:
        gaps = [(abs(those - row) / np.maximum(1, abs(row))).max(axis=1).min() for row in these]
        return float(np.max([0.0, *gaps]))

    # A score at the threshold may fall on either side of it.
    margin = OPENCV_TOLERANCE
    both = [worst(expected, rows(THRESHOLD - margin)), worst(rows(THRESHOLD + margin), expected)]
    return float(np.max(both))


def with_onnx(file: Path, batch: Array, names: list[str]) -> list[list[Array]]:
    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    assert json.loads(session.get_modelmeta().custom_metadata_map["names"]) == names
    return [list(image) for image in zip(*session.run(None, {"images": batch}), strict=True)]


def with_opencv(weights: Path, batch: Array, is_classifier: bool) -> list[list[Array]]:
    # OpenCV's heads zero low scores and run NMS, unless told not to.
    cfg = weights.with_name("opencv.cfg")
    text = re.sub(r"\nthresh=.*", "", weights.with_suffix(".cfg").read_text())
    cfg.write_text(re.sub(r"\[(region|yolo)\]", r"[\1]\nthresh=0\nnms_threshold=0", text))
    net = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    results = []
    for image in batch:
        net.setInput(image[None])
        rows = np.concatenate(net.forward(net.getUnconnectedOutLayersNames())).astype(np.float32)
        results.append([rows.ravel()] if is_classifier else [rows[:, :4], rows[:, 5:]])
    return results


def check(case: Case, scratch: Path) -> bool:
    images = sorted((case.data / "images").glob("*.png"))
    pixels = np.array([cv2.imread(str(image), cv2.IMREAD_COLOR_RGB) for image in images])
    batch = pixels.transpose(0, 3, 1, 2).astype(np.float32) / np.float32(255)
    is_classifier = case.data.name == "classifier"
    expected = ours(case, images, is_classifier)
    assert sum(map(len, expected)) > 0, f"{case.name} has nothing to compare"

    file, weights = scratch / f"{case.name}.onnx", scratch / f"{case.name}.weights"
    for target in file, weights:
        trainer("export", *case.model, "--to", target)
    names = (case.data / "x.names").read_text().split()
    peers = [("ONNX Runtime", expected, with_onnx(file, batch, names), ONNX_TOLERANCE)]
    if case.fits_opencv:
        if "[region]" in weights.with_suffix(".cfg").read_text():
            expected = ours(case, images, is_classifier, OPENCV_REGION_NMS)
        results = with_opencv(weights, batch, is_classifier)
        peers.append(("OpenCV", expected, results, OPENCV_TOLERANCE))
    else:
        print(f"{case.name:14} {'OpenCV':13} skipped: it lacks some of these layer options")
    passed = True
    for peer, expected, results, tolerance in peers:
        errors = [
            abs(own - theirs[0]).max() if is_classifier else detection_error(own, *theirs)
            for own, theirs in zip(expected, results, strict=True)
        ]
        error = float(np.max(errors))
        print(f"{case.name:14} {peer:13} {error:.1e} {'ok' if error <= tolerance else 'FAILED'}")
        passed &= error <= tolerance
    return passed


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        cases = [golden_case(case) for case in sorted(GOLDEN.iterdir()) if case.is_dir()]
        cases += [trained_case(name, scratch) for name in NETWORKS]
        verdicts = [check(case, scratch) for case in cases]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
