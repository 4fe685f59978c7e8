"""How the saved model's reported figures compare with what it delivers on fresh images.

python benchmarks/saved_model.py domains PACS OUT
python benchmarks/saved_model.py calibration CLASS_DIRECTORIES OUT TRAIN_PER_CLASS FRESH_PER_CLASS
python benchmarks/saved_model.py rare 101_ObjectCategories OUT
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import dfisher

OPTIONS = {"workers": 1, "progress": False}
SETTINGS = {"study": {"labels": False, "curves": False, "equal_size": False}}


def list_images(root):
    """Return `path` and `label`, shuffled, with each image's `rank` within its class."""
    files = sorted(
        p for p in Path(root).glob("*/**/*") if p.suffix.lower() in (".jpg", ".jpeg", ".png")
    )
    labels = [file.relative_to(root).parts[0] for file in files]
    images = pd.DataFrame({"path": map(str, files), "label": labels}).sample(frac=1, random_state=0)
    return images.assign(rank=images.groupby("label").cumcount())


def select_ranks(images, start, stop):
    return images.query("@start <= rank < @stop")[["path", "label"]]


def measure_recall(predicted_labels, images):
    correct = predicted_labels.loc[images["path"]].to_numpy() == images["label"]
    return 100 * correct.groupby(images["label"]).mean()


def compare_domains(root, out):
    """Each domain is the target of the other three, and of a source with random labels."""
    domains = {path.name: list_images(path) for path in sorted(Path(root).iterdir())}
    for target, images in domains.items():
        train = {
            name: select_ranks(each, 0, 40) for name, each in domains.items() if name != target
        }
        noise = select_ranks(pd.concat(domains[name] for name in train), 40, 50)
        train["random"] = noise.assign(label=np.random.default_rng(0).permutation(noise["label"]))
        test, fresh = select_ranks(images, 0, 40), select_ranks(images, 40, 80)
        results = dfisher.run(
            f"{out}/{target}", train=train, test=test, settings=SETTINGS, **OPTIONS
        )
        scores = dfisher.Model.load(results.url).predict(fresh, workers=1)
        print(target, results.model.using, "reported", results.model.intervals["accuracy"])
        print("  fresh", measure_recall(scores.idxmax(axis=1), fresh).mean().round(1))
        print("  test", results.means["accuracy"].round(1).to_dict(), flush=True)


def compute_calibration_error(probabilities, is_right):
    """Return the expected calibration error in 15 bins, in points."""
    bins = (15 * probabilities).astype(int).clip(max=14)
    return 100 * np.abs(np.bincount(bins, probabilities - is_right)).sum() / len(bins)


def measure_calibration(root, out, train_count, fresh_count):
    """Train with no test set. Compare the estimate and the probabilities with fresh images."""
    images, train_count = list_images(root), int(train_count)
    fresh = select_ranks(images, train_count, train_count + int(fresh_count))
    train = {"images": select_ranks(images, 0, train_count)}
    results = dfisher.run(out, train=train, settings=SETTINGS, **OPTIONS)
    top = dfisher.Model.load(out).predict_labels(fresh, workers=1).loc[fresh["path"]]
    probabilities = top["probability"].to_numpy()
    is_right = top["label"].to_numpy() == fresh["label"].to_numpy()
    simulated = np.random.default_rng(0).random((100, len(fresh))) < probabilities
    floor = np.mean([compute_calibration_error(probabilities, each) for each in simulated])
    print("estimated", results.model.intervals["accuracy"], "on", results.model.image_count)
    print("fresh", measure_recall(top["label"], fresh).mean().round(1), "on", len(fresh))
    print(f"ECE {compute_calibration_error(probabilities, is_right):.1f}; by chance {floor:.1f}")


def measure_rare_recall(root, out):
    """Train on two classes of 100 images and one of two, for several choices of the rare class."""
    images = list_images(root)
    large = images[images["label"].isin(["airplanes", "Motorbikes"])]
    for name in "chair", "ketch", "dalmatian", "laptop", "sunflower":
        rare = images[images["label"] == name]
        train = {"images": pd.concat([select_ranks(large, 0, 100), select_ranks(rare, 0, 2)])}
        test = select_ranks(pd.concat([large, rare]), 0, 130).drop(train["images"].index)
        test = test.groupby("label").head(30)
        results = dfisher.run(out, train=train, test=test, settings=SETTINGS, **OPTIONS)
        print({label: round(value) for label, value in results.model.recall.items()}, flush=True)


if __name__ == "__main__":
    commands = {
        "domains": compare_domains,
        "calibration": measure_calibration,
        "rare": measure_rare_recall,
    }
    commands[sys.argv[1]](*sys.argv[2:])
