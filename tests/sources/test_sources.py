import json
import os
import re

import pandas as pd
import pytest
from layouts import (
    build_hub_parquet,
    build_parquet,
    build_tar,
    build_zip,
    read_contents,
    write_files,
)
from servers import serve_directory

from dfisher.errors import DfisherError
from dfisher.sources.listing import list_source

# Listing never decodes, so each "image" holds a word by which the tests know it.
PHOTOS = {"cat/a.jpg": b"tom", "cat/deep/b.JPEG": b"felix", "chien é/c.v2.png": b"rex"}
EXPECTED = {b"tom": {"cat": 1}, b"felix": {"cat": 1}, b"rex": {"chien é": 1}}
HIDDEN_FILES = [
    "cat/._a.jpg",
    "cat/.DS_Store",
    "__MACOSX/cat/a.jpg",
    ".cache/d.jpg",
    "cat/notes.md",
]
CSV = "path,label\ncat/a.jpg,cat\ncat/deep/b.JPEG,cat\nchien é/c.v2.png,chien é\n"


CAT_TAR, DOG_TAR = build_tar({"1.JPEG": "tom", "2.JPEG": "felix"}), build_tar({"./1.JPEG": "rex"})
WEBDATASET = {
    "s-08.tar": build_tar(
        {"1.cls": "cat\n", "1.jpg": "tom", "2.left.jpg": "felix", "2.cls": "cat"}
    ),
    "s-09.tar": build_tar(
        {"1.jpg": "rex", "1.json": json.dumps({"label": "chien é"}), "1.txt": "hi"}
    ),
}
PATHS, LABELS = list(PHOTOS), ["cat", "cat", "chien é"]
HUB = build_hub_parquet(PHOTOS, label=(["unused", "chien é", "cat"], [2, 2, 1]))
JSON_LINES = "".join(
    json.dumps({"file_name": path, "label": label, "note": note}) + "\n"
    for path, label, note in zip(PATHS, LABELS, [1, "two", {}], strict=True)
)
BATCHES = {"b/0.jpg": "tom", "a/1.jpg": "felix", "b/2.jpg": "rex"}
BATCHES_CSV = "file_name,label\nb/0.jpg,cat\na/1.jpg,cat\nb/2.jpg,chien é\n"
LAYOUTS = {
    "class directories": (PHOTOS | dict.fromkeys(HIDDEN_FILES, "junk"), ""),
    "trailing slash": (PHOTOS, "/"),
    "glob of directories": (PHOTOS | {"other/d.jpg": "no"}, "/c*"),
    "glob of files": (PHOTOS | dict.fromkeys(HIDDEN_FILES, "junk"), "/**/*.*"),
    "directories beside their tar": (PHOTOS | {"all.tar": build_tar(PHOTOS)}, ""),
    "csv": (PHOTOS | {"m.csv": CSV}, "/m.csv"),
    "csv in a subfolder": (PHOTOS | {"x/m.CSV": CSV.replace("\nc", "\n../c")}, "/x/m.CSV"),
    "parquet": (
        PHOTOS | {"m.parquet": build_parquet(path=PATHS, label=["cat", "cat", "chien é"])},
        "/m.parquet",
    ),
    "directory of shards": (WEBDATASET | {"s-08.parquet": "index"}, ""),
    "glob of shards": (WEBDATASET, "/*.tar"),
    "range of shards": (WEBDATASET | {"s-10.tar": "no"}, "/s-{08..09}.tar"),
    "tar of directories": (
        {
            "a.tar": build_tar(
                {f"top/{k}": "junk" for k in HIDDEN_FILES}
                | {f"top/{k}": v for k, v in PHOTOS.items()}
            )
        },
        "/a.tar",
    ),
    "zip": (
        {"a.zip": build_zip({f"top/{k}": v for k, v in PHOTOS.items()})},
        "/a.zip",
    ),
    "stored zip": ({"a.ZIP": build_zip(PHOTOS | dict.fromkeys(HIDDEN_FILES, "junk"), 0)}, ""),
    "zip per class": (
        {
            "cat.zip": build_zip({"1.jpg": "tom", "x/2.jpg": "felix"}),
            "chien é.zip": build_zip({"1.jpg": "rex"}),
        },
        "",
    ),
    "tars in class directories": ({"cat/0.tar": CAT_TAR, "chien é/0.tar": DOG_TAR}, ""),
    "classes within batches": ({f"batch{i}/{k}": v for i, (k, v) in enumerate(PHOTOS.items())}, ""),
    "hub parquet": (
        {"data/train-00000-of-00001.parquet": HUB, "README.md": "", "logo.png": "no"},
        "",
    ),
    "hub parquet of paths": (
        PHOTOS
        | {"a.parquet": build_hub_parquet(dict.fromkeys(PHOTOS), label=(LABELS[1:], [0, 0, 1]))},
        "/a.parquet",
    ),
    "parquet of bytes": (
        {"a.parquet": build_parquet(image=[*EXPECTED], label=LABELS)},
        "/a.parquet",
    ),
    "json lines": (PHOTOS | {"m.jsonl": JSON_LINES}, "/m.jsonl"),
    "headerless list": (PHOTOS | {"m.txt": CSV.partition("\n")[2].replace(",", " ")}, "/m.txt"),
    "headerless csv": (PHOTOS | {"m.csv": CSV.partition("\n")[2]}, "/m.csv"),
    "metadata.csv": (BATCHES | {"metadata.csv": BATCHES_CSV}, ""),
    "metadata.csv in a zip": (
        {"a.zip": build_zip(BATCHES | {"metadata.csv": BATCHES_CSV})},
        "/a.zip",
    ),
    "metadata.jsonl": (
        {f"x/{k}": v for k, v in (PHOTOS | {"metadata.jsonl": JSON_LINES}).items()},
        "",
    ),
    "metadata of bare names": (
        BATCHES | {"metadata.csv": re.sub("[ab]/|.jpg", "", BATCHES_CSV)},
        "",
    ),
    "metadata with decomposed accents": (
        PHOTOS | {"metadata.csv": CSV.replace("é/", "e\u0301/")},
        "",
    ),
    "metadata from the parent": (
        BATCHES | {"metadata.csv": re.sub("([ab]/)", r"x/\1", BATCHES_CSV)},
        "",
    ),
    "indicator columns": (
        BATCHES
        | {"_classes.csv": "filename, cat, chien é\nb/0.jpg, 1, 0\na/1.jpg, 1, 0\nb/2.jpg, 0, 1"},
        "",
    ),
    "csv of ids beside a zip": (
        {"images.zip": build_zip(BATCHES), "m.csv": "image_id,label\n0,cat\n1,cat\n2,chien é\n"},
        "/m.csv",
    ),
    "metadata without labels": (PHOTOS | {"metadata.csv": "file_name,text\ncat/a.jpg,Tom\n"}, ""),
    "img2dataset files": (
        {f"0000{i % 2}/{i}.jpg": content for i, content in enumerate(EXPECTED)}
        | {f"0000{i % 2}/{i}.json": json.dumps({"label": name}) for i, name in enumerate(LABELS)}
        | {"00000_stats.json": "{}", "00000.parquet": build_parquet(label=LABELS)},
        "",
    ),
    "json without labels": (PHOTOS | {"cat/a.jpg.json": '{"title": "Tom"}'}, ""),
    "masks in shards": (
        {
            "0.tar": build_tar(
                {"1.cls": "cat", "1.jpg": "tom", "1.depth.png": "no", "1.seg.png": "no"}
                | {"2.cls": "cat", "2.edges.jpg": "no", "2.png": "felix"}
                | {"3.cls": "chien é", "3.rgb.png": "rex", "3.mask.png": "no"}
            )
        },
        "",
    ),
    "numbered names": (
        {
            "a.tar": build_tar(
                {"cat/x.1.jpg": "tom", "cat/x.2.jpg": "felix", "chien é/x.3.jpg": "rex"}
            )
        },
        "",
    ),
    "tar per class": ({"cat.tar": CAT_TAR, "chien é.tar": DOG_TAR}, ""),
    "tar of tars": ({"a.tar": build_tar({"cat.tar": CAT_TAR, "chien é.tar": DOG_TAR})}, "/a.tar"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_images_and_labels(root, layout):
    files, suffix = LAYOUTS[layout]
    write_files(root, files)
    assert read_contents(root + suffix) == EXPECTED
    assert read_contents(root + suffix, labelled=False) == {photo: {} for photo in EXPECTED}


@pytest.mark.parametrize(
    "suffix", ["/m.csv", "/s-{08..09}.tar", "/a.zip?v=1", "/a.parquet?v=1#all"]
)
def test_manifests_and_shards_are_read_from_a_web_server(tmp_path, suffix):
    write_files(
        tmp_path, PHOTOS | WEBDATASET | {"m.csv": CSV, "a.zip": build_zip(PHOTOS), "a.parquet": HUB}
    )
    with serve_directory(tmp_path) as server:
        assert read_contents(server.url + suffix) == EXPECTED


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("/cat/a.jpg", {b"tom"}),
        ("/cat/deep", {b"felix"}),
        ("/c*/*.png", {b"rex"}),
        ("/p.csv", {b"tom"}),
    ],
)
def test_images_to_predict_need_no_labels(root, suffix, expected):
    write_files(root, PHOTOS | {"p.csv": "path\ncat/a.jpg\n"})
    assert set(read_contents(root + suffix, labelled=False)) == expected


def test_a_listing_is_sorted_absolute_and_stamped(tmp_path, monkeypatch):
    write_files(tmp_path / "odd [1] #2", dict(reversed(PHOTOS.items())))
    monkeypatch.chdir(tmp_path)
    os.utime("odd [1] #2/cat/a.jpg", ns=(5, 5_000))
    images = list_source("odd [1] #2").images.to_pylist()
    assert [row["url"] for row in images] == [f"{tmp_path}/odd [1] #2/{name}" for name in PHOTOS]
    url = images[0]["url"]
    assert images[0].pop("stamp").startswith("5000@")
    assert images[0] == {"image": url, "url": url, "offset": -1, "size": 3}


def test_a_file_that_becomes_readable_gets_a_new_stamp(tmp_path, monkeypatch):
    write_files(tmp_path, {"cat/a.jpg": "tom"})
    monkeypatch.setattr(os, "access", lambda *_: False)  # as for anyone but root
    (tmp_path / "cat/a.jpg").chmod(0o000)
    locked = list_source(tmp_path).images["stamp"]
    (tmp_path / "cat/a.jpg").chmod(0o644)
    assert list_source(tmp_path).images["stamp"] != locked


def test_symlinks_are_followed_except_in_cycles(tmp_path):
    write_files(tmp_path, {"store/a.jpg": "tom", "set/dog/c.jpg": "rex"})
    (tmp_path / "set/cat").symlink_to(tmp_path / "store")
    (tmp_path / "set/dog/up").symlink_to(tmp_path / "set")
    assert read_contents(tmp_path / "set") == {b"tom": {"cat": 1}, b"rex": {"dog": 1}}
    (tmp_path / "set/dog/broken.jpg").symlink_to(tmp_path / "nowhere")
    assert list_source(tmp_path / "set").images["size"].to_pylist() == [3, -1, 3]


VOC = {
    **{f"JPEGImages/00{n}.jpg": name for n, name in enumerate(["tom", "both", "none"])},
    "ImageSets/Main/trainval.txt": "002\r\n000\r\n001\r\n\r\n",
    "ImageSets/Main/val.txt": "001\n",
    "ImageSets/Main/cat_trainval.txt": "000  1\n001  0\n002 -1\n",
    "ImageSets/Main/old_dog_trainval.txt": "002\t-1\n001\t1\n000\t-1\n",
    "ImageSets/Main/cat_val.txt": "001  0\n",
}


def test_voc_has_several_labels_difficult_images_and_its_own_holdout(root):
    write_files(root, VOC)
    expected = {b"tom": {"cat": 1}, b"both": {"cat": -1, "old_dog": 1}, b"none": {}}
    assert read_contents(f"{root}#trainval") == expected
    trainval, val = list_source(f"{root}/#trainval"), list_source(f"{root}#val")
    assert trainval.holdout.tolist() == [False, True, False]
    assert val.holdout is None
    assert trainval.collection == val.collection == root


def test_the_real_voc_sample_is_listed_whole(sample_data):
    listing = list_source(f"{sample_data}/VOC2007#trainval")
    cats = (sample_data / "VOC2007/ImageSets/Main/cat_trainval.txt").read_text().split()[1::2]
    assert (len(listing.images), len(listing.labels.classes)) == (232, 8)
    assert listing.labels.counts[listing.labels.classes.index("cat")] == cats.count("1")


CSV_VARIANTS = {
    "semicolons": CSV.replace(",", ";"),
    "tabs": CSV.replace(",", "\t"),
    "windows": "\ufeff" + CSV.replace("\n", "\r\n").replace("/", "\\"),
    "decomposed accents": CSV.replace("é/", "e\u0301/"),
    "old mac": CSV.replace("\n", "\r"),
    "title": 'My photos, "all"\nPath\n\nsep=,\n' + CSV,
    "headings": CSV.replace("path,label", " File Path ,LABEL"),
    "blank rows": CSV.replace("\n", "\n,\n\n  \n"),
    "spaces and quotes": CSV.replace(",cat", ' , "cat"'),
    "trailing separators": CSV.replace("cat\n", "cat,,\n"),
    "joined twice": CSV + CSV.replace("\nc", "\n./c"),
    "totals": CSV + "Total,3\n",
    "pasted from a chat": f"```csv\n{CSV}```\n",
    "comments": CSV + "# checked, twice, today\n# done\n",
    "notes": CSV.replace("label", "label,note").replace("g,cat", 'g,cat,"two\nlines"'),
}


@pytest.mark.parametrize("form", CSV_VARIANTS)
def test_csv_dialects_give_the_same_listing(tmp_path, form):
    write_files(tmp_path, PHOTOS | {"m.csv": CSV_VARIANTS[form]})
    assert read_contents(tmp_path / "m.csv") == EXPECTED


@pytest.mark.parametrize(
    "manifest",
    [
        "path,label,state\na.jpg,cat,\na.jpg,07,Positive\nb.jpg,cat,ignore\nc.jpg,cat,negative\n",
        "path,label,ignore\na.jpg,cat,FALSE\nb.jpg,cat,TRUE\nc.jpg,,\na.jpg,07,0\n",
        "path,labels,difficult\na.jpg,cat; 07,\nb.jpg,cat,1\nc.jpg,,\n",
        "path,labels,ignore\na.jpg,\"['cat', '07']\",\nb.jpg,['cat'],1\nc.jpg,[],\n",
        build_parquet(
            path=["a.jpg", "b.jpg", "c.jpg"],
            label=[["cat", "07"], ["cat"], None],
            ignore=[False, True, None],
        ),
    ],
    ids=["state", "flag", "lists", "python lists", "parquet"],
)
def test_manifests_hold_several_labels_and_ignored_ones(tmp_path, manifest):
    name = "m.csv" if isinstance(manifest, str) else "m.parquet"
    write_files(tmp_path, {"a.jpg": "a", "b.jpg": "b", "c.jpg": "c", name: manifest})
    assert read_contents(tmp_path / name) == {
        b"a": {"cat": 1, "07": 1},
        b"b": {"cat": -1},
        b"c": {},
    }


def test_a_label_may_hold_a_comma_and_a_file_may_be_missing(root):
    write_files(
        root, {"a.jpg": "a", "m.csv": f'path,label\n{root}/a.jpg,"tench, Tinca"\nx/y.jpg,NA\n'}
    )
    listing = list_source(f"{root}/m.csv")
    assert listing.labels.classes == ("NA", "tench, Tinca")
    assert listing.images["size"].to_pylist() == [1, -1]


def build_manifest(text):
    return {"a.jpg": "a", "m.csv": text}, "/m.csv"


INVALID_SOURCES = {
    "no file or directory": ({}, "/absent"),
    "No file matches": (PHOTOS, "/*.tar"),
    "no images in": ({"a/notes.md": "x"}, ""),
    "has no class directories": (PHOTOS, "/cat/deep"),
    "several splits.*#train.*#val": ({"train/cat/a.jpg": "a", "val/cat/a.jpg": "a"}, ""),
    "Unpack the archive": ({"a.7z": "x"}, "/a.7z"),
    "not a whole zip": ({"a.zip": "x"}, "/a.zip"),
    "save it as CSV": ({"a.xlsx": "x"}, "/a.xlsx"),
    "needs a split.*#trainval.*#val": (VOC, ""),
    "no split 'test'": (VOC, "#test"),
    "has no split 'test': it has no": (PHOTOS, "#test"),
    "Line 1 of .*cat_val": (VOC | {"ImageSets/Main/cat_val.txt": "001 yes"}, "#val"),
    "which val.txt lacks": (VOC | {"ImageSets/Main/cat_val.txt": "1 1"}, "#val"),
    "cat_val.txt is empty": (VOC | {"ImageSets/Main/cat_val.txt": ""}, "#val"),
    "Line 2 .* unclosed quote": build_manifest('path,label\na.jpg,"cat\nb.jpg,"dog\n'),
    "None of the files.*JPEGImages": (
        VOC | {"ImageSets/Main/val.txt": "9", "ImageSets/Main/cat_val.txt": "9 1"},
        "#val",
    ),
    "is compressed": ({"a.tar.gz": build_tar(PHOTOS, "w:gz")}, "/a.tar.gz"),
    "not a whole tar": ({"a.tar": CAT_TAR[:514]}, "/a.tar"),
    "truncated at": ({"a.tar": CAT_TAR[:1100]}, "/a.tar"),
    "no file .*s-10.tar": (WEBDATASET, "/s-{08..10}.tar"),
    "has no label": ({"000.tar": CAT_TAR, "001.tar": DOG_TAR}, ""),
    "no readable label file where others do": (WEBDATASET | {"s-10.tar": DOG_TAR}, ""),
    "no header": build_manifest("a,cat\n"),
    "it is empty": build_manifest(""),
    "lists no images": build_manifest("path,label"),
    "no 'label' column": build_manifest("path,kind\na.jpg,cat\n"),
    "several 'label' columns": build_manifest("path,label,Label\na.jpg,cat,dog\n"),
    "has 3 cells": build_manifest("path,label\na.jpg,cat,dog\n"),
    "looks like several": build_manifest("path,label\na.jpg,cat;dog\nb.jpg,cat\nc.jpg,dog\n"),
    "holds 'maybe'": build_manifest("path,label,ignore\na.jpg,cat,maybe\n"),
    "unclosed quote": build_manifest('path,label\na.jpg,"cat\nb.jpg,dog\n'),
    "None of the files": build_manifest("path,label\nelsewhere/b.jpg,cat\n"),
    "None of the files .*/1.jpg": ({"a/1.jpg": "", "b/1.jpg": "", "m.txt": "1.jpg cat"}, "/m.txt"),
    "Line 2 .* not UTF-8": build_manifest("path,label\na.jpg,café\n".encode("cp1252")),
    "Line 3 .* unclosed quote.* to line 5": build_manifest(
        'path,label,note\na.jpg,cat,\nb.jpg,cat,"big\nc.jpg,dog,\nd.jpg,dog,"big\n'
    ),
    "Line 2 .* unclosed quote.* to line 4": build_manifest(
        'path,label,note\na.jpg,cat,"big\nc.jpg,dog,\nd.jpg,dog,5"\n'
    ),
    "Line 1 .* above the header": build_manifest("b.jpg,dog\npath,label\na.jpg,cat\n"),
    "Line 2 .* one label": build_manifest("a.jpg,cat\nb.jpg,cat,dog\n"),
    "'0 1 0' .* looks like several": build_manifest("a.jpg 0 1 0\n"),
    r"'cat\|owl' .* looks like several": build_manifest("path,label\na.jpg,cat|owl\nb.jpg,cat\n"),
    "'clear road' .* looks like several": build_manifest(
        "path,labels\na.jpg,clear road\nb.jpg,road water\nc.jpg,clear\n"
    ),
    "may be one class or several": build_manifest('path,labels\na.jpg,"tench, Tinca"\nb.jpg,eel\n'),
    "one-hot": build_manifest('path,label\na.jpg,"[0, 1]"\nb.jpg,"[1, 0]"\n'),
    "both a 'label' and a 'class'": build_manifest(
        "path,class,label\na.jpg,cat,1\na.jpg,dog,0\nb.jpg,dog,1\n"
    ),
    "Line 2 .* not a JSON object": ({"m.jsonl": '{"path": "a.jpg"}\n[1]\n'}, "/m.jsonl"),
    "images0001.tar.* has no label": ({"images0001.tar": CAT_TAR, "images0002.tar": DOG_TAR}, ""),
    "train.tar.* has no label": ({"train.tar": CAT_TAR, "test.tar": DOG_TAR}, "#train"),
    "batch0/a.jpg has no label": ({"batch0/a.jpg": "a", "batch1/b.jpg": "b"}, ""),
    "save_additional_columns": (
        {f"0000{i}/{i}.{s}": "{}" for i in (0, 1) for s in ("jpg", "json")},
        "",
    ),
    "metadata.csv lists no image that exists": (PHOTOS | {"metadata.csv": BATCHES_CSV}, ""),
    "several configurations": ({f"{n}/train-00000-of-00001.parquet": HUB for n in "ab"}, "#train"),
    "configurations: a, b": ({f"{n}/train/0000.parquet": HUB for n in "ab"}, "#train"),
    "Dataset.to_parquet": ({"data-00000-of-00001.arrow": "x"}, ""),
    "If .*labels.csv holds the labels": ({"a.jpg": "a", "labels.csv": "a.jpg,cat"}, ""),
    "If the file names hold them": ({"cat.1.jpg": "a", "dog.1.jpg": "b"}, ""),
    "'id,label'.* call the column that names the images": build_manifest("id,label\na,cat\n"),
    "no 'label' column, only 'path'\\.": build_manifest("images/a.jpg\nimages/b.jpg\n"),
    "label 2, but its schema names 1": (
        {"a.parquet": build_hub_parquet(PHOTOS, label=(["a"], [0, 0, 2]))},
        "",
    ),
    "metadata.csv has no header": (PHOTOS | {"metadata.csv": ""}, ""),
    "The column 'z' holds ''": (
        PHOTOS | {"_classes.csv": "filename,x,y,z\ncat/a.jpg,0,1,\n"},
        "",
    ),
    "m.jsonl .* it is empty": ({"m.jsonl": "\n"}, "/m.jsonl"),
    "only 0 and 1": (PHOTOS | {"_classes.csv": "filename,x,y\ncat/a.jpg,0,2\n"}, ""),
    "git lfs pull": ({"a.parquet": "version https://git-lfs.github.com/spec/v1"}, ""),
    "Cannot read": ({"m.parquet": "path,label"}, "/m.parquet"),
}


@pytest.mark.parametrize("message", INVALID_SOURCES)
def test_invalid_sources_are_refused_with_their_cause(root, message):
    files, suffix = INVALID_SOURCES[message]
    write_files(root, files)
    with pytest.raises(DfisherError, match=message):
        list_source(root + suffix)


def test_password_in_a_url_is_refused_and_not_repeated(tmp_path):
    url = "memory://me:hunter2@bucket/a.jpg"
    write_files(tmp_path, {"m.csv": f"path,label\n{url},cat\n"})
    for source in (url, tmp_path / "m.csv"):
        with pytest.raises(DfisherError, match="storage options") as refusal:
            list_source(source)
        assert "hunter2" not in str(refusal.value)


def test_indicator_columns_may_be_written_as_floats(tmp_path):
    write_files(tmp_path, {"a.jpg": "a", "m.csv": "path,cat,dog\na.jpg,0.00,1.000E+00\n"})
    assert read_contents(tmp_path / "m.csv") == {b"a": {"dog": 1}}


def test_rows_are_never_dropped_in_silence(tmp_path, caplog):
    rows = "path,label,note\n#1.jpg,1.0\n,2.0,\nimage,2.000e+00,\n"
    write_files(tmp_path, {"#1.jpg": "a", "image": "b", "m.csv": rows})
    assert read_contents(tmp_path / "m.csv") == {b"a": {"1": 1}, b"b": {"2": 1}}
    assert "Ignoring 1 rows" in caplog.text


def test_unused_files_are_counted_by_extension(root):
    others = dict.fromkeys(["cat/b.DNG", "cat/c.dng", "README", "x.y/.hidden", "b/0.seg.png"], "")
    write_files(root, BATCHES | others | {"metadata.csv": BATCHES_CSV, "a/unlisted.png": ""})
    assert list_source(root).ignored_files == {".dng": 2, ".png": 2, "": 1}


def test_a_dataframe_lists_paths_or_bytes(tmp_path, monkeypatch):
    write_files(tmp_path, PHOTOS)
    monkeypatch.chdir(tmp_path)
    labels = pd.Categorical(LABELS)
    for frame in (
        pd.DataFrame({"path": PATHS, "label": labels, "note": [object(), 1, None]}),
        pd.DataFrame({"labels": [[name] for name in LABELS]}, pd.Index(PATHS, name="image")),
        pd.DataFrame({"File name": [tmp_path / path for path in PATHS], "class": LABELS}),
        pd.DataFrame({"image": [*EXPECTED], "label": labels}),
        pd.DataFrame({"image": [{"bytes": v, "path": None} for v in EXPECTED], "label": labels}),
        pd.DataFrame({"image": [{"bytes": None, "path": k} for k in PATHS], "label": labels}),
    ):
        assert read_contents(frame) == EXPECTED
    with pytest.raises(DfisherError, match="'label' column of the DataFrame holds int, str"):
        list_source(pd.DataFrame({"path": PATHS, "label": ["cat", 1, 2]}))
    with pytest.raises(DfisherError, match="a DataFrame, got int"):
        list_source(5)


def test_a_single_class_keeps_its_subdirectories(tmp_path):
    write_files(tmp_path, {"bullet_train/2020/a.jpg": "a", "bullet_train/2021/a.jpg": "b"})
    assert list_source(tmp_path).labels.classes == ("bullet_train",)


def test_a_directory_around_the_class_directories_gets_a_warning(tmp_path, caplog):
    write_files(tmp_path, {f"pets/{name}/a.jpg": name for name in ("cat", "dog", "eel")})
    list_source(tmp_path / "pets")
    assert not caplog.text
    list_source(tmp_path)
    assert "has the class 'pets'" in caplog.text
