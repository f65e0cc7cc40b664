#!/usr/bin/env python3
"""Checks that pycocotools gives `trainer eval`'s COCO figures from its exported detections.

The labels are a golden network's own detections, moved about, so that every IoU threshold decides
something. There are crowds, ids with gaps and out of order, a class without labels, equal scores
in different images, and over 100 detections of a class in an image.
"""

import json
import os
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

CASE = Path("tests/golden/yolo-mse").resolve()
IMAGES = 24
TOLERANCE = 1e-4


def trainer(command: str, *rest: str | Path) -> list[dict[str, Any]]:
    """Runs a command on the golden network, and parses the lines of JSON that it prints."""
    model = [CASE / "net.cfg", "--weights", CASE / "before.weights", "--names", CASE / "x.names"]
    words = [os.environ["TRAINER_BIN"], command, *model, "--json", "--nms", "0.8", *rest]
    output = subprocess.check_output([str(word) for word in words], text=True)
    return [json.loads(line) for line in output.splitlines()]


def write_images(folder: Path) -> None:
    """Writes blocks of random colour. Each image comes twice."""
    for index in range(IMAGES):
        draw = random.Random(index // 2)
        across, down = draw.randint(4, 12), draw.randint(4, 12)
        rows = (b"".join(draw.randbytes(3) * 8 for _ in range(across)) * 8 for _ in range(down))
        header = f"P6 {8 * across} {8 * down} 255\n".encode()
        (folder / f"{index:02}.ppm").write_bytes(header + b"".join(rows))


def annotations(folder: Path) -> dict[str, Any]:
    """A COCO data set whose boxes lie near the network's detections."""
    draw, names = random.Random(0), (CASE / "x.names").read_text().split()
    images: list[dict[str, Any]] = []
    boxes: list[dict[str, Any]] = []
    lines = trainer("detect", folder, "--threshold", "0.005")
    for line, image_id in zip(lines, draw.sample(range(1000), IMAGES), strict=True):
        width, height = line["width"], line["height"]
        name = Path(line["image"]).name
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        usable = [found for found in line["detections"] if found["class"] < len(names) - 1]
        for found in draw.sample(usable[:40], draw.randint(0, 20)) + draw.sample(usable, 3):
            crowd = draw.random() < 0.1
            edges = []
            for centre, size, side in (("x", "w", width), ("y", "h", height)):
                for way in (-1, 1):
                    reach = found[size] * draw.gauss(0.9 if crowd else 0.5, 0.06)
                    edges.append(min(max(found[centre] + way * reach, 0), 1) * side)
            left, right, top, bottom = edges
            if min(right - left, bottom - top) > 1:
                box = {
                    "id": len(boxes) + 1,
                    "image_id": image_id,
                    "category_id": 5 + 3 * found["class"],
                    "bbox": [left, top, right - left, bottom - top],
                    "area": (right - left) * (bottom - top),
                    "iscrowd": int(crowd),
                }
                boxes.append(box)
    categories = [{"id": 5 + 3 * index, "name": name} for index, name in enumerate(names)]
    return {"info": {}, "images": images, "annotations": boxes, "categories": categories}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        labels, results = folder / "labels.json", folder / "results.json"
        write_images(folder)
        labels.write_text(json.dumps(annotations(folder)))
        [ours] = trainer("eval", "--data", labels, "--split", "all", "--coco", results)
        truths = COCO(str(labels))
        theirs = COCOeval(truths, truths.loadRes(str(results)), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()
    pairs = [(ours["map50_95"], theirs.stats[0]), (ours["map50"], theirs.stats[1])]
    assert 0.01 < ours["map50_95"] < ours["map50"] < 0.99, ours
    for index, scores in enumerate(ours["per_class"]):
        precision = theirs.eval["precision"][:, :, index, 0, -1]
        for key, average in (("ap50", precision[0].mean()), ("ap50_95", precision.mean())):
            pairs.append((-1 if scores[key] is None else scores[key], average))
    worst = max(abs(one - other) for one, other in pairs)
    print(f"{len(pairs)} figures differ from pycocotools by at most {worst:.1e}")
    assert worst <= TOLERANCE, pairs


if __name__ == "__main__":
    main()
