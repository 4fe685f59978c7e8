"""The effect on validation data of each choice in the presets, one change at a time.

    python benchmarks/preset_choices.py VOC2007 101_ObjectCategories SCRATCH

VOC07 trains on train and scores val. Caltech-101 trains on 15 images a class and scores 15 others.
"""

import shutil
import sys
from pathlib import Path

from saved_model import list_images, select_ranks

import dfisher

SETTINGS = {"study": {"labels": False, "curves": False}}
CHANGES = {
    "paper": [{}, {"channels.sift": {"zoom": 1, "scale_step": 2**0.5}}],
    "default": [
        {},
        {"channels.colour": False},
        {"channels.sift.fisher.pyramid": ["1x1", "3x1"]},
        {"channels.sift.fisher.pyramid": ["1x1", "3x1", "1x3", "2x2"]},
        {"channels.sift.vocabulary.gaussians": 512},
        {"images.mirror": True},
        {"channels.sift": {"patch": 16, "step": 4}},
        {"channels.sift.vocabulary.dimensions": 96},
    ],
}


def main():
    voc, caltech, scratch = (Path(argument).resolve() for argument in sys.argv[1:4])
    photos = list_images(caltech).query("label != 'BACKGROUND_Google'")
    problems = {
        "mAP": (f"{voc}#train", f"{voc}#val"),
        "accuracy": (select_ranks(photos, 0, 15), select_ranks(photos, 15, 30)),
    }
    for metric, (train, test) in problems.items():
        shutil.rmtree(scratch, ignore_errors=True)
        for preset, changes in CHANGES.items():
            options = {"preset": preset, "settings": SETTINGS, "progress": False}
            with dfisher.Run(scratch, train={"train": train}, test=test, **options) as run:
                for change in changes:
                    row = run.vary(change).evaluate().findings.rows["train"]
                    print(f"| {preset} | {change} | {getattr(row, metric)} |", flush=True)


if __name__ == "__main__":
    main()
