"""Leaks, duplicates, placeholders and label conflicts, through whole runs."""

import shutil

import cv2
import numpy as np
import pytest
from photos import EDITS, add_scratch, draw_frame, draw_photo, halve, write_jpeg
from runs import get_used_images, open_run
from textures import (
    ANGLES,
    draw_image,
    draw_source,
    list_images,
    write_manifest,
    write_near_duplicate,
)

from dfisher import DfisherError, Results
from dfisher.audit import conflicts


def test_identical_file_is_a_leak_even_if_the_image_is_blank(tmp_path):
    source, test = draw_source(tmp_path / "a", 4, 1), draw_source(tmp_path / "test", 2, 0)
    cv2.imwrite(original := test / "flat" / "blank.png", np.full((96, 96), 200, np.uint8))
    copy = shutil.copy(original, source / "flat")
    results = open_run(tmp_path / "run", train={"a": source}, test=test).evaluate()
    leaks = results.leaks[["image", "test_image", "kind", "action"]].to_numpy().tolist()
    assert leaks == [[str(copy), str(original), "copy", "left out"]]
    assert results.sources.loc["a", "trained_on"] == 12


def write_photos(root, seeds):
    """Write one photo for each seed, in the class that the seed's parity names."""
    return [write_jpeg(root / f"c{seed % 2}" / f"{seed}.jpg", draw_photo(seed)) for seed in seeds]


def list_groups(results):
    return {frozenset(rows["image"]) for _, rows in results.duplicates.groupby("first_copy")}


@pytest.mark.parametrize("policy", ["remove", "list", "off"])
def test_leak_policy_applies_to_edited_copies_and_keeps_suspects(tmp_path, policy):
    source, originals = tmp_path / "a", write_photos(tmp_path / "test", range(len(EDITS) + 1))
    clean, action = (
        write_photos(source, range(100, 110)),
        "left out" if policy == "remove" else "kept",
    )
    expected = {
        write_jpeg(source / "c0" / f"{name}.jpg", edit(draw_photo(seed))): [
            originals[seed],
            kind,
            action,
        ]
        for seed, (name, (edit, kind)) in enumerate(EDITS.items())
    }
    suspect = write_jpeg(source / "c0" / "scratched.jpg", add_scratch(draw_photo(len(EDITS))))
    expected[suspect] = [originals[-1], "same scene", "kept"]
    run = open_run(
        tmp_path / "run", {"audit.leaks": policy}, train={"a": source}, test=tmp_path / "test"
    )
    results = run.evaluate()

    rows = results.leaks[["image", "test_image", "kind", "action"]].to_numpy().tolist()
    assert {image: rest for image, *rest in rows} == ({} if policy == "off" else expected)
    assert get_used_images(run, "a") == {*clean, *([suspect] if policy == "remove" else expected)}
    assert ("test images were left out (9 in a)" in results.verdict) == (policy == "remove")
    assert ("test images were trained on (9 in a)" in results.verdict) == (policy == "list")
    assert ("(1 in a). They resemble 10.0% of" in results.verdict) == (policy != "off")
    assert Results.load(tmp_path / "run").verdict == results.verdict


def test_frames_of_a_fixed_camera_are_distinct_but_their_copies_are_not(tmp_path):
    rng, scene, frames = np.random.default_rng(0), draw_photo(0), {}
    for split, count in ("train", 10), ("test", 4):
        for name, pixels in ("empty", scene), ("scratched", add_scratch(scene)):
            frames[split, name] = [
                write_jpeg(tmp_path / split / name / f"{i}.jpg", draw_frame(pixels, rng))
                for i in range(count)
            ]
    leak, duplicate = (
        write_jpeg(
            tmp_path / "train/empty" / f"{split}.jpg", cv2.imread(frames[split, "empty"][0]), 60
        )
        for split in ("test", "train")
    )
    run = open_run(tmp_path / "run", train={"a": tmp_path / "train"}, test=tmp_path / "test")
    results = run.evaluate()
    assert results.leaks[["image", "test_image"]].to_numpy().tolist() == [
        [leak, frames["test", "empty"][0]]
    ]
    assert list_groups(results) == {frozenset([duplicate, frames["train", "empty"][0]])}
    assert run.train()["a"].examples.labels.counts.tolist() == [11, 10]


def test_frames_of_a_moving_part_are_distinct_but_crops_of_a_photo_are_not(tmp_path):
    rng, scene, photo = (
        np.random.default_rng(0),
        cv2.resize(draw_photo(0), (240, 180)),
        draw_photo(1),
    )
    for i, (top, left) in enumerate([(0, 0), (0, 13), (10, 0), (10, 13), (0, 26), (10, 26)]):
        frame = draw_frame(scene[top : top + 160, left : left + 200], rng)
        write_jpeg(tmp_path / "train/part" / f"{i}.jpg", frame)
    crops = [
        write_jpeg(tmp_path / "train/photo" / f"{i}.jpg", pixels)
        for i, pixels in enumerate([photo, photo[7:-7, 10:-10]])
    ]
    issues = open_run(tmp_path / "run", train={"a": tmp_path / "train"}).audit()["a"]
    assert sorted(issues["image"]) == crops


def test_copies_with_different_labels_are_conflicts_that_a_majority_settles(tmp_path):
    tied, outvoted, mirrored, *_ = write_photos(source := tmp_path / "a", [0, 2, 4, *range(10, 20)])
    stray = write_jpeg(source / "c1" / "tied.jpg", halve(cv2.imread(tied)))
    minority = shutil.copy(outvoted, source / "c1")
    shutil.copy(outvoted, source / "c0" / "second.jpg")
    write_jpeg(source / "c1" / "mirrored.jpg", cv2.imread(mirrored)[:, ::-1])
    run = open_run(tmp_path / "run", train={"a": source})
    results = run.evaluate()

    rows = results.suspect_labels[["image", "label", "suggested"]].to_numpy().tolist()
    assert rows[0] == [str(minority), "c1", "c0"]
    assert sorted(rows[1:3]) == [[tied, "c0", "c1"], [stray, "c1", "c0"]]
    assert set(map(str, list_images(source))) - get_used_images(run, "a") == {
        tied,
        stray,
        str(minority),
    }
    assert run.train()["a"].examples.labels.counts.tolist() == [8, 6]
    assert results.sources.loc["a", "conflicts"] == 3


@pytest.mark.parametrize("has_multi_label_rows", [True, False])
def test_copies_share_labels_in_a_multi_label_source(tmp_path, monkeypatch, has_multi_label_rows):
    if not has_multi_label_rows:  # Then it is multi-label because conflicts are so many.
        monkeypatch.setattr(conflicts, "_MAX_CONFLICT_COUNT", 0)
    paths = write_photos(tmp_path / "a", range(6))
    rows = [(path, f"c{seed % 2}") for seed, path in enumerate(paths)]
    rows += [(write_jpeg(tmp_path / "copy.jpg", halve(draw_photo(0))), "c1")]
    rows += [(paths[1], "c2")] * has_multi_label_rows
    run = open_run(tmp_path / "run", train={"a": write_manifest(tmp_path / "a.csv", rows)})
    assert run.train()["a"].examples.labels.counts.tolist()[:2] == [4, 5]


def test_duplicate_groups_span_sources_and_cover_the_test_set(tmp_path):
    write_photos(tmp_path / "large", range(12))
    write_photos(tmp_path / "small", [20, 21])
    for seed in range(4):
        write_jpeg(tmp_path / f"small/c{seed % 2}/crop{seed}.jpg", draw_photo(seed)[6:, :-10])
    write_photos(tmp_path / "test", range(30, 34))
    for quality in range(50, 100, 5):
        write_jpeg(tmp_path / f"test/c0/q{quality}.jpg", draw_photo(30), quality)
    train = {name: tmp_path / name for name in ("large", "small")}
    run = open_run(tmp_path / "run", train=train, test=tmp_path / "test")
    results, table = run.evaluate(), run.train()["large"].examples.table

    def count_groups(*sources):
        return len(set(table.duplicate_groups[table.select_sources(*sources)]))

    assert (count_groups("large", "small"), count_groups("test")) == (14, 4)
    assert results.duplicates["source"].value_counts().to_dict() == {"test": 11, "small": 4}
    assert results.findings.test_images == 14
    [note] = [note for note in results.summary.notes if "contains" in note]
    assert note.startswith("large largely contains small: it has copies of 4 of its 6 images")


@pytest.mark.parametrize("clean_count", [0, 1])
def test_a_source_that_the_audit_empties_is_omitted_unless_it_is_alone(tmp_path, clean_count):
    write_photos(tmp_path / "test", range(4))
    write_photos(tmp_path / "leaky", [*range(4), *range(50, 50 + clean_count)])
    write_photos(tmp_path / "a", range(10, 20))
    train = {name: tmp_path / name for name in ("a", "leaky")}
    results = open_run(tmp_path / "run", train=train, test=tmp_path / "test").evaluate()
    assert results.findings.sources == ["a"]
    assert results.sources.loc["leaky", ["copies", "trained_on"]].tolist() == [4, 0]
    assert any(note.startswith("leaky is not compared") for note in results.summary.notes)
    with pytest.raises(DfisherError, match="leaky has no"):
        open_run(tmp_path / "run", train={"leaky": train["leaky"]}, test=tmp_path / "test").train()


def test_a_copy_that_cannot_be_read_again_is_a_suspect(tmp_path):
    write_photos(tmp_path / "test", range(2))
    write_jpeg(copy := tmp_path / "a/c0/copy.jpg", halve(draw_photo(0)))
    write_photos(tmp_path / "a", range(10, 14))
    run = open_run(tmp_path / "run", train={"a": tmp_path / "a"}, test=tmp_path / "test")
    run.encode()
    copy.write_bytes(b"overwritten")
    assert run.audit()["a"][["detail", "action"]].to_numpy().tolist() == [["same scene", "kept"]]


def test_duplicates_share_a_split_and_placeholders_are_dropped(tmp_path):
    source = draw_source(tmp_path / "a", 10, 1)
    originals = list_images(source / "flat")
    duplicates = [
        write_near_duplicate(path, source / "flat" / f"duplicate{n}.jpg")
        for n, path in enumerate(originals)
    ]
    draw_image(unavailable := tmp_path / "unavailable.jpg", 0.5, np.random.default_rng(5))
    for name in ANGLES:
        for index in range(5):
            write_near_duplicate(unavailable, source / name / f"placeholder{index}.jpg")
    run = open_run(tmp_path / "run", train={"a": source})
    results, examples = run.evaluate(), run.train()["a"].examples

    held_out_images = get_used_images(run, "a", held_out=True)
    assert [str(path) in held_out_images for path in originals] == [
        duplicate in held_out_images for duplicate in duplicates
    ]
    assert held_out_images & set(duplicates)
    assert examples.labels.counts.tolist() == [20, 10, 10]
    dropped = results.duplicates.query("action == 'left out'")
    assert set(dropped["image"]) == set(map(str, source.glob("*/placeholder*")))
    assert results.sources.loc["a", ["duplicates", "placeholders"]].tolist() == [10, 15]


def test_colour_variants_of_one_image_keep_their_own_labels(tmp_path):
    draw_image(pattern := tmp_path / "pattern.jpg", 0.5, np.random.default_rng(5))
    luma, source = 64 + cv2.imread(pattern, 0) // 2, draw_source(tmp_path / "a", 4, 1)
    for name, chroma in {"flat": (128, 128), "steep": (150, 110), "upright": (110, 150)}.items():
        planes = np.dstack([luma, *(np.full_like(luma, each) for each in chroma)])
        cv2.imwrite(source / name / "shirt.jpg", cv2.cvtColor(planes, cv2.COLOR_YCrCb2BGR))
    duplicate = write_near_duplicate(
        source / "steep" / "shirt.jpg", source / "steep" / "duplicate.jpg"
    )
    run = open_run(tmp_path / "run", train={"a": source})
    assert run.train()["a"].examples.labels.counts.tolist() == [5, 6, 5]
    assert set(run.evaluate().duplicates["image"]) == {
        duplicate,
        str(source / "steep" / "shirt.jpg"),
    }


def test_uniformly_repeated_images_are_not_placeholders(tmp_path):
    source = draw_source(tmp_path / "a", 2, 1)
    for path in list_images(source):
        for index in range(9):
            shutil.copy(path, path.with_stem(f"{path.stem}-{index}"))
    assert len(get_used_images(open_run(tmp_path / "run", train={"a": source}), "a")) == 60
