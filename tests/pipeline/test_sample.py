import zarr
from runs import open_run
from textures import draw_source


def test_sources_of_unequal_size_share_the_descriptor_count_equally(tmp_path):
    train = {"large": draw_source(tmp_path / "a", 8, 1), "small": draw_source(tmp_path / "b", 4, 2)}
    open_run(tmp_path / "run", {"sample.descriptors": 480}, train=train).sample()
    counts = [
        zarr.open_array(path, mode="r")[:] for path in tmp_path.glob("run/samples/*/*/counts")
    ]
    assert sorted(each.tolist() for each in counts) == [[10] * 24, [20] * 12]
