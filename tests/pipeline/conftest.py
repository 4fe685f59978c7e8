import pytest
import stripes

import dfisher


@pytest.fixture
def train_source(tmp_path):
    return stripes.draw_source(tmp_path / "images", 16, seed=0)


@pytest.fixture
def test_source(tmp_path):
    return stripes.draw_source(tmp_path / "test", 8, seed=1)


@pytest.fixture
def open_run(client, train_source, test_source, tmp_path):
    """Open a small run with no state in memory, as a new command would."""

    def open_run(settings=(), name="run", **arguments):
        sources = {
            "train": {"a": train_source},
            "test": test_source,
            "preset": "paper",
            **arguments,
        }
        run = dfisher.Run(
            tmp_path / name, settings=stripes.SETTINGS, client=client, progress=False, **sources
        )
        return run.vary(dict(settings))

    return open_run
