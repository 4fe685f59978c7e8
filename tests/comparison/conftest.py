"""A test set and a complete run that the whole-run tests share."""

import numpy as np
import pytest
from runs import open_run
from textures import ALL_STUDIES, ANGLES, draw_image, draw_source


@pytest.fixture(scope="module")
def test_set(tmp_path_factory):
    return draw_source(tmp_path_factory.mktemp("test"), 6, seed=0)


@pytest.fixture(scope="module")
def study_run(tmp_path_factory, test_set):
    """A complete run with all studies. The source `small` lacks a class and has one wrong label."""
    root = tmp_path_factory.mktemp("studied")
    small = draw_source(root / "small", 8, 2, {"flat": 0.0, "steep": 1.0})
    draw_image(small / "flat" / "wrong.jpg", ANGLES["steep"], np.random.default_rng(3))
    sources = {"train": {"big": draw_source(root / "big", 12, 1), "small": small}, "test": test_set}
    run = open_run(root / "run", ALL_STUDIES, **sources)
    run.evaluate()
    return root, sources, run
