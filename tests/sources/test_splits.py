import io

import numpy as np
import pytest
import scipy.io
from layouts import build_hub_parquet, build_tar, build_zip, read_contents, write_files

from dfisher.errors import DfisherError
from dfisher.sources.listing import list_source

TRAIN, VAL = (
    {"cat/a.jpg": b"tom", "dog/b.jpg": b"rex"},
    {"cat/c.jpg": b"felix", "dog/d.jpg": b"fido"},
)
EXPECTED = {
    "train": {b"tom": {"cat": 1}, b"rex": {"dog": 1}},
    "val": {b"felix": {"cat": 1}, b"fido": {"dog": 1}},
}
ROWS = "cat/a.jpg,cat,train\ndog/b.jpg,dog,train\ncat/c.jpg,cat,Valid\ndog/d.jpg,dog,val.\n"


def add_prefix(prefix, files):
    return {f"{prefix}/{name}": content for name, content in files.items()}


def build_shard(files):
    return build_hub_parquet(files, label=(["cat", "dog"], [0, 1]))


DIRECTORIES = add_prefix("train", TRAIN) | add_prefix("validation", VAL)
LAYOUTS = {
    "directories": (DIRECTORIES, ""),
    "nested directories": (
        add_prefix("x/seg_train/seg_train", TRAIN) | add_prefix("x/seg_val/seg_val", VAL),
        "",
    ),
    "splits within classes": (
        {
            k.replace("/", f"/{s}/"): v
            for s, d in (("train", TRAIN), ("val", VAL))
            for k, v in d.items()
        },
        "",
    ),
    "splits in the names of classes": (
        {k.replace("/", "-train/"): v for k, v in TRAIN.items()}
        | {k.replace("/", "-val/"): v for k, v in VAL.items()},
        "",
    ),
    "only validation in the names of classes": (
        {"a.tar": build_tar(TRAIN | {k.replace("/", "_val/"): v for k, v in VAL.items()})},
        "/a.tar",
    ),
    "zip": ({"a.zip": build_zip(add_prefix("top", DIRECTORIES))}, "/a.zip"),
    "tars": ({"x-train-000.tar": build_tar(TRAIN), "x-val-000.tar": build_tar(VAL)}, "/*.tar"),
    "column": (TRAIN | VAL | {"m.csv": f"path,label,Split\n{ROWS}"}, "/m.csv"),
    "flag": (
        TRAIN
        | VAL
        | {
            "m.csv": "path,label,is_valid\n"
            + ROWS.replace("train", "False").replace("Valid", "True").replace("val.", "1")
        },
        "/m.csv",
    ),
    "metadata without labels": (
        TRAIN | VAL | {"metadata.csv": f"file_name,text,split\n{ROWS}"},
        "",
    ),
    "metadata": (TRAIN | VAL | {"metadata.csv": f"file_name,label,data set\n{ROWS}"}, ""),
    "hub": (
        {"data/train-00000-of-00001.parquet": build_shard(TRAIN)}
        | {"data/validation-00000-of-00001-9f2c.parquet": build_shard(VAL)},
        "",
    ),
    "converted hub": (
        {"x/train/0000.parquet": build_shard(TRAIN), "x/val/0000.parquet": build_shard(VAL)},
        "",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_format_selects_a_split_and_refuses_to_guess(root, layout):
    files, suffix = LAYOUTS[layout]
    write_files(root, files)
    source, both = root + suffix, EXPECTED["train"] | EXPECTED["val"]
    for split, expected in (EXPECTED | {"train+val": both, "all": both}).items():
        assert read_contents(f"{source}#{split}") == expected
    assert set(read_contents(f"{source}#val", labelled=False)) == set(EXPECTED["val"])
    assert set(read_contents(source, labelled=False)) == set(both)
    with pytest.raises(DfisherError, match=r"several splits.*#.*train"):
        list_source(source)
    with pytest.raises(DfisherError, match="no split 'test'"):
        list_source(f"{source}#test")


def test_archives_of_other_splits_are_not_opened(tmp_path):
    write_files(tmp_path, {"train.tar": "corrupt", "val.tar": build_tar(VAL)})
    assert read_contents(f"{tmp_path}#val") == EXPECTED["val"]
    with pytest.raises(DfisherError, match="several splits"):
        list_source(tmp_path)


@pytest.mark.parametrize(
    "classes",
    [
        ("bus", "train"),
        ("bullet_train", "cat", "test_tube"),
        ("bullet", "bullet_train", "cat", "test_tube", "tube"),
        (*"abc", "test", "train"),
    ],
)
@pytest.mark.parametrize("form", ["{}/a.jpg", "{}.tar"])
def test_classes_may_be_named_like_splits(tmp_path, classes, form):
    write_files(tmp_path, {form.format(name): build_tar({"a.jpg": name}) for name in classes})
    assert list_source(tmp_path).labels.classes == classes


def test_a_manifest_whose_paths_name_splits_warns_and_can_select_one(tmp_path, caplog):
    rows = "".join(f"{path} {path.split('/')[1]}\n" for path in DIRECTORIES)
    write_files(tmp_path, DIRECTORIES | {"m.txt": rows})
    assert len(list_source(tmp_path / "m.txt").images) == 4
    assert "train and validation" in caplog.text
    assert read_contents(f"{tmp_path}/m.txt#train") == EXPECTED["train"]


def test_voc_is_read_from_its_tar(tmp_path):
    files = {"JPEGImages/1.jpg": "tom", "SegmentationClass/1.png": "no"}
    files |= {"ImageSets/Main/test.txt": "1", "ImageSets/Main/cat_test.txt": "1 1"}
    write_files(tmp_path, {"VOCtest.tar": build_tar(add_prefix("VOCdevkit/VOC2007", files))})
    assert read_contents(f"{tmp_path}/VOCtest.tar#test") == {b"tom": {"cat": 1}}


FISH, BIRD = "n01443537", "n01530575"
SYNSET_LABELS = {b"0": {BIRD: 1}, b"1": {FISH: 1}}
TINY = {
    f"train/{FISH}/images/{FISH}_0.JPEG": "fish",
    f"train/{FISH}/{FISH}_boxes.txt": "",
    f"train/{BIRD}/images/{BIRD}_0.JPEG": "bird",
    "val/images/val_0.JPEG": "0",
    "val/images/val_1.JPEG": "1",
    "val/val_annotations.txt": f"val_0.JPEG\t{BIRD}\t0\t3\t4\t6\nval_1.JPEG\t{FISH}\t5\t5\t7\t9\n",
    "test/images/test_0.JPEG": "unlabelled",
    "words.txt": f"{FISH}\tgoldfish, Carassius auratus\n{BIRD}\tbrambling\n",
}


@pytest.mark.parametrize("form", ["/tiny#{}", "/tiny/{}", "/tiny.zip#{}"])
def test_tiny_imagenet_is_read_as_distributed(root, form):
    write_files(root, add_prefix("tiny", TINY) | {"tiny.zip": build_zip(add_prefix("t", TINY))})
    train, val = root + form.format("train"), root + form.format("val")
    assert read_contents(train) == {b"fish": {FISH: 1}, b"bird": {BIRD: 1}}
    assert read_contents(val) == SYNSET_LABELS
    words = {FISH: "goldfish, Carassius auratus", BIRD: "brambling"}
    assert list_source(train).display_names == list_source(val).display_names == words
    assert (list_source(train).ignored_files, list_source(val).ignored_files) == ({".txt": 1}, {})


def test_tiny_imagenets_test_split_has_no_labels(tmp_path):
    write_files(tmp_path, TINY)
    with pytest.raises(DfisherError, match=r"test_0\.JPEG has no label"):
        list_source(f"{tmp_path}#test")


def build_devkit():
    """Its IDs are not in the order of the synsets."""
    synsets = np.array([(1, BIRD), (2, FISH)], [("ILSVRC2012_ID", object), ("WNID", object)])
    scipy.io.savemat(meta := io.BytesIO(), {"synsets": synsets})
    files = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": "1\n2\n"}
    return add_prefix("ILSVRC2012_devkit_t12/data", files)


IMAGES = {"ILSVRC2012_val_00000001.JPEG": "0", "ILSVRC2012_val_00000002.JPEG": "1"}
SOLUTION = (
    f"ImageId,PredictionString\nILSVRC2012_val_00000002,{FISH} 1 2 3 4 {FISH} 5 6 7 8 \n"
    f"ILSVRC2012_val_00000001,{BIRD} 1 2 3 4 \n"
)
OFFICIAL = {
    "ILSVRC2012_img_val.tar": build_tar(IMAGES),
    "ILSVRC2012_img_train.tar": "not opened",
    "ILSVRC2012_devkit_t12.tar.gz": build_tar(build_devkit(), "w:gz"),
}
KAGGLE = add_prefix("ILSVRC/Data/CLS-LOC/val", IMAGES) | {"LOC_val_solution.csv": SOLUTION}
SWAPPED_COLUMNS = "\n".join(",".join(row.split(",")[::-1]) for row in SOLUTION.splitlines())


@pytest.mark.parametrize(
    ("files", "suffix"),
    [
        (OFFICIAL, "#val"),
        (OFFICIAL, "/ILSVRC2012_img_val.tar"),
        (add_prefix("val", IMAGES) | build_devkit(), "/val"),
        (KAGGLE, "#val"),
        (KAGGLE | {"LOC_val_solution.csv": SWAPPED_COLUMNS}, "#val"),
        (KAGGLE, "/ILSVRC/Data/CLS-LOC/val"),
    ],
)
def test_imagenets_validation_labels_are_found_beside_its_images(root, files, suffix):
    write_files(root, files)
    assert read_contents(root + suffix) == SYNSET_LABELS


def test_imagenets_validation_images_alone_name_the_missing_file(tmp_path):
    write_files(tmp_path, add_prefix("val", IMAGES))
    with pytest.raises(DfisherError, match="devkit"):
        list_source(tmp_path / "val")


@pytest.mark.parametrize(
    ("text", "message"), [("", "lists no images"), (SOLUTION.replace(BIRD, ""), "Line 3 of")]
)
def test_an_incomplete_kaggle_solution_is_refused(tmp_path, text, message):
    write_files(tmp_path, KAGGLE | {"LOC_val_solution.csv": text})
    with pytest.raises(DfisherError, match=message):
        list_source(f"{tmp_path}#val")


def test_voc_without_class_lists_is_labelled_by_its_boxes(root):
    box = "<object><name>{}</name><difficult>{}</difficult><part><name>head</name></part></object>"
    boxes = {"a": [("cat", 1), ("cat", 0), ("dog", 1)], "b": []}
    files = {"ImageSets/Main/val.txt": "a\nb\n"}
    for name, objects in boxes.items():
        xml = f"<annotation>{''.join(box.format(*each) for each in objects)}</annotation>"
        files |= {f"Annotations/{name}.xml": xml, f"JPEGImages/{name}.png": name}
    write_files(root, files)
    assert read_contents(f"{root}#val") == {b"a": {"cat": 1, "dog": -1}, b"b": {}}


def test_voc_ids_may_hold_spaces_and_images_may_differ_in_extension(root):
    files = {"images (1).jpg": "a", "images (1).png": "mask", "No #1, at 15.45.jpeg": "b"}
    files = add_prefix("JPEGImages", files)
    files["ImageSets/Main/val.txt"] = '# IDs\nimages (1)\n"No #1, at 15.45",\n'
    files["ImageSets/Main/cat_val.txt"] = "images (1) -1 # checked\nNo #1, at 15.45  1\n"
    write_files(root, files)
    assert read_contents(f"{root}#val") == {b"a": {}, b"b": {"cat": 1}}


def test_a_list_of_paths_is_labelled_by_its_class_directories(root):
    write_files(root, add_prefix("Images", TRAIN | VAL) | {"TestImages.txt": "\n".join(VAL)})
    assert read_contents(f"{root}/TestImages.txt") == EXPECTED["val"]
