import pytest
import stripes

import dfisher


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("stripes")
    stripes.draw_source(data_directory / "a", 12, seed=0)
    stripes.draw_source(data_directory / "b", 8, seed=1, classes=["across", "down"])
    stripes.draw_source(data_directory / "test", 5, seed=2)
    (data_directory / "a/down/broken.jpg").write_bytes(b"no image")
    return data_directory


@pytest.fixture(scope="module")
def run(data_directory, client):
    """Two sources, two views, a Fisher channel whose length is no whole block, and a pooled one."""
    settings = {
        **stripes.SETTINGS,
        "vocabulary": {"gaussians": 5, "dimensions": 9},
        "channels.mean": {"descriptor": "sift", "patch": 16, "encoding": "pooled"},
        "fisher.per_gaussian": 0.5,
        "fusion.standardise": True,
        "images.mirror": True,
        "classifier.c": 4,
    }
    train = {name: data_directory / name for name in "ab"}
    arguments = {"preset": "paper", "settings": settings, "client": client, "progress": False}
    with dfisher.Run(
        data_directory / "run", train=train, test=data_directory / "test", **arguments
    ) as run:
        run.evaluate()
        yield run
