"""Tables 1 to 3 and Figures 4 to 6 of Bosch et al., on any class directories."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from dfisher.api.runs import Run
from dfisher.config.settings import ForestSettings
from dfisher.errors import DfisherError
from dfisher.execution.context import CacheKey
from dfisher.learners.histograms.kernel_svm import MAX_ROWS
from dfisher.protocols.common import Path, open_run, save_table
from dfisher.protocols.splits import SOURCE, Split, draw_split, list_split_classes, measure_accuracy
from dfisher.storage.artifacts import Arrays

Row = dict[str, Any]

_FORESTS: dict[str, dict[str, Any]] = {
    "forest-random": {"tests": "random"},
    "forest-entropy": {},
    "forest-learned": {"tests": "learned", "multiply": True},
    "ferns-random": {"ferns": True, "tests": "random"},
    "ferns-entropy": {"ferns": True},
    "ferns-learned": {
        "ferns": True,
        "tests": "learned",
        "multiply": True,
        "size": 1000,
        "depth": 4,
    },
}
_SVM, _PAPERS_FOREST = "svm", "forest-entropy"
METHODS = _SVM, *_FORESTS

# The published figures. Tables 1 and 2 are of Caltech-256.
_TABLE_1 = 38.7, 42.5, 42.9, 43.5, 42.8
_TABLE_2 = {
    "forest-random": 41.9,
    "forest-entropy": 43.5,
    "ferns-random": 41.0,
    "ferns-entropy": 42.6,
}
_TABLE_3 = {  # Caltech-101, then Caltech-256
    (_SVM, 30): (81.3, np.nan),
    ("forest-entropy", 15): (70.4, 38.6),
    ("forest-entropy", 30): (80.0, 45.3),
    ("ferns-entropy", 15): (70.0, 37.5),
    ("ferns-entropy", 30): (79.2, 44.0),
}


@dataclass(frozen=True)
class _Benchmark:
    """Measures methods on the same splits of one run."""

    run: Run
    train_images: Sequence[int]
    test_images: int
    classes: int | None
    splits: int
    regions: int
    jitter: int
    methods: Sequence[str]

    def __call__(
        self,
        method: str = _PAPERS_FOREST,
        *,
        images: int | None = None,
        regions: int | None = None,
        jitter: int = 0,
        channel: str | None = None,
        **forest: Any,
    ) -> Row:
        """The mean accuracy and its deviation over the splits."""
        others = [name for name in self.run.settings.channels if channel and name != channel]
        run = self.run.vary(
            {
                "histograms.classifier": "svm" if method == _SVM else "forest",
                "histograms.regions": self.regions if regions is None else regions,
                "histograms.jitter": jitter,
                "forest": ForestSettings().model_dump() | _FORESTS.get(method, {}) | forest,
                "channels": dict.fromkeys(others, False),
            }
        )
        found = [
            self._measure_split(run, images or max(self.train_images), n)
            for n in range(self.splits)
        ]
        deviation = np.std(found, ddof=1) if self.splits > 1 else np.nan
        return {"accuracy": np.mean(found), "deviation": deviation}

    def _measure_split(self, run: Run, images: int, repeat: int) -> float:
        """Only the figure is kept: there are hundreds of models, of up to 300 MB."""
        training_set, test = draw_split(
            self.run,
            train_images=images,
            test_images=self.test_images,
            repeat=repeat,
            most_classes=self.classes,
        )
        if len(run.settings.histogram_channels) == len(run.settings.channels):
            # With one classifier there is nothing to blend, so no use for held-out scores.
            training_set = training_set.clear_held_out()
        tables = {"seed", "histograms", "svm", "forest", "classifier", "fusion"}
        inputs = training_set.get_cache_inputs(run.settings.channels)
        inputs["test"] = training_set.table.fingerprint_images(test)
        key = CacheKey("protocols", run.settings.model_dump(include=tables) | inputs)

        def compute_accuracy() -> Arrays:
            with run.context.open_scratch(key) as scratch:
                return {"accuracy": np.array(measure_accuracy(scratch, Split(training_set, test)))}

        label = f"Testing {training_set.name}"
        return float(
            run.attempt(lambda _: run.context.cache_arrays(label, key, compute_accuracy))[
                "accuracy"
            ]
        )

    @property
    def counts(self) -> list[int]:
        """The numbers of training images along a curve."""
        return sorted({*range(5, max(self.train_images), 5), max(self.train_images)})


def _measure_table1(benchmark: _Benchmark) -> Iterator[Row]:
    for similar, published in enumerate(_TABLE_1):
        yield {"s": similar, **benchmark(regions=similar), "paper (Caltech-256)": published}


def _measure_table2(benchmark: _Benchmark) -> Iterator[Row]:
    for method in (name for name in benchmark.methods if name != _SVM):
        row: Row = {"method": method}
        for channel in benchmark.run.settings.histogram_channels:
            row[channel] = benchmark(method, channel=channel)["accuracy"]
        row["all"], row["deviation"] = benchmark(method).values()
        yield row | {"paper (Caltech-256)": _TABLE_2.get(method, np.nan)}


def _measure_table3(benchmark: _Benchmark) -> Iterator[Row]:
    for method in benchmark.methods:
        for images in benchmark.train_images:
            classes = len(list_split_classes(benchmark.run, images)[: benchmark.classes])
            rows = classes * images * (1 + benchmark.run.settings.images.mirror)
            # Jitter would take the SVM far past its limit.
            ours = {"accuracy": np.nan, "deviation": np.nan}
            if method != _SVM or rows <= MAX_ROWS:
                ours = benchmark(method, images=images, jitter=benchmark.jitter * (method != _SVM))
            published = _TABLE_3.get((method, images), (np.nan, np.nan))
            theirs = zip(("paper (Caltech-101)", "paper (Caltech-256)"), published, strict=True)
            yield {"method": method, "training images": images, **ours, **dict(theirs)}


def _measure_figure4(benchmark: _Benchmark) -> Iterator[Row]:
    for size in 10, 30, 50, 70, 100:
        for tests in "random", "entropy":
            yield _build_point(
                "(a) trees", f"{tests} tests", size, benchmark(tests=tests, size=size)
            )
        for depth in 10, 15, 20:
            yield _build_point(
                "(b) trees", f"depth {depth}", size, benchmark(depth=depth, size=size)
            )


def _measure_figure5(benchmark: _Benchmark) -> Iterator[Row]:
    for tests in "random", "entropy":
        for features in 1, 10, 100, 1000, 10_000:
            found = benchmark(tests=tests, features=features)
            yield _build_point("(a) features in a test", f"{tests} tests", features, found)
    for jitter in sorted({0, benchmark.jitter}):
        for images in benchmark.counts:
            found = benchmark(images=images, jitter=jitter)
            yield _build_point("(b) training images", f"{jitter} jittered copies", images, found)


def _measure_figure6(benchmark: _Benchmark) -> Iterator[Row]:
    for method in (name for name in benchmark.methods if name != _SVM):
        for images in benchmark.counts:
            found = benchmark(method, images=images, jitter=benchmark.jitter)
            yield _build_point("training images", method, images, found)


def _build_point(panel: str, curve: str, x: int, found: Row) -> Row:
    return {"panel": panel, "curve": curve, "x": x, **found}


PARTS: dict[str, Callable[[_Benchmark], Iterator[Row]]] = {
    part.__name__.removeprefix("_measure_"): part
    for part in (
        _measure_table1,
        _measure_table2,
        _measure_table3,
        _measure_figure4,
        _measure_figure5,
        _measure_figure6,
    )
}


def bosch(
    source: Path,
    out: Path,
    *,
    only: Sequence[str] = (),
    methods: Sequence[str] = (),
    train_images: Sequence[int] = (15, 30),
    caltech_256: bool = False,
    splits: int = 10,
    regions: int = 3,
    jitter: int = 10,
    **arguments: Any,
) -> dict[str, pd.DataFrame]:
    """Each table, and each figure's points, by name. The run keeps them as CSV and PNG files.

    Table 3 has every number of ``train_images``; the rest use the largest. Up to 50 images of each
    class are tested or, for ``caltech_256``, 25 of each of the first 250 classes. ``regions`` and
    ``jitter`` apply wherever the paper used its own. ``methods`` chooses the classifiers of Tables
    2 and 3 and Figure 6.
    """
    for given, known in (only, PARTS), (methods, METHODS):
        if unknown := set(given) - set(known):
            raise DfisherError(f"There is no {min(unknown)!r}. Choose from: {', '.join(known)}.")
    with open_run(out, arguments, "bosch", train={SOURCE: source}) as run:
        if not run.settings.histogram_channels:
            raise DfisherError("This protocol needs the channels of the preset bosch.")
        list_split_classes(run, max(train_images))  # Refuse before any image is encoded.
        if run.settings.images.turn is None:  # One encoding serves with and without jitter.
            run = run.vary({"images.turn": jitter > 0})
        test_images, classes = (25, 250) if caltech_256 else (50, None)
        benchmark = _Benchmark(
            run, train_images, test_images, classes, splits, regions, jitter, methods or METHODS
        )
        tables = {}
        for name in only or PARTS:
            if not (rows := list(PARTS[name](benchmark))):
                continue  # None of the methods belongs in it.
            tables[name] = save_table(run, f"bosch-{name}.csv", pd.DataFrame(rows))
            if name.startswith("figure"):
                run.store.write_file(f"bosch-{name}.png", _plot_points(tables[name]))
        return tables


def _plot_points(points: pd.DataFrame) -> bytes:
    panels = points.groupby("panel")
    figure = Figure(figsize=(4.8 * len(panels), 3.6), layout="constrained")
    for index, (panel, curves) in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), index, xlabel=panel, ylabel="accuracy (%)")
        for label, curve in curves.groupby("curve"):
            errors = curve["deviation"].fillna(0)
            axes.errorbar(curve["x"], curve["accuracy"], errors, marker=".", label=label)
        axes.set_xscale("log" if curves["x"].max() >= 1000 else "linear")
        axes.legend()
    figure.savefig(png := io.BytesIO(), format="png", dpi=100)
    return png.getvalue()
