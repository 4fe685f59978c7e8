import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import sparse

from dfisher.errors import DfisherError
from dfisher.sources.capping import cap_per_class
from dfisher.sources.classes import (
    find_near_matches,
    map_labels,
    shorten_display_names,
    unify_classes,
)
from dfisher.sources.labels import Labels

tables = arrays(np.int8, array_shapes(min_dims=2, max_dims=2), elements=st.integers(-1, 1))


def build_labels(states, classes=None):
    states = np.asarray(states, np.int8)
    return Labels(tuple(classes or "abcdefgh"[: states.shape[1]]), sparse.csr_array(states))


def build_one_hot(*classes):
    return build_labels(np.eye(len(classes)), classes)


def get_positives(labels):
    columns = labels.states.toarray().T
    return {
        c: np.flatnonzero(s == 1).tolist() for c, s in zip(labels.classes, columns, strict=True)
    }


def test_targets_follow_the_rows_and_classes_asked_for():
    labels = build_labels([[1, 0], [-1, 1]], ["cat", "dog"])
    targets = labels.to_targets(np.array([1, -1, 0]), ["dog", "cow", "cat"])
    assert targets.dtype == np.int8
    assert targets.tolist() == [[1, -1, 0], [-1, -1, -1], [-1, -1, 1]]
    assert Labels.create_empty(2).to_targets(np.arange(2), ["cat"]).tolist() == [[-1], [-1]]


@given(tables, st.data())
def test_take_equals_dense_indexing(states, data):
    rows = np.array(data.draw(st.lists(st.integers(-1, len(states) - 1))), int)
    padded = np.vstack([states, np.zeros_like(states[:1])])
    np.testing.assert_array_equal(build_labels(states).take(rows).states.toarray(), padded[rows])


@given(tables, st.data())
def test_duplicates_get_the_union_of_their_labels(states, data):
    groups = data.draw(arrays(int, len(states), elements=st.sampled_from([-4, 0, 9])))
    merged = build_labels(states).merge_groups(groups).states.toarray()
    for row, column in np.ndindex(states.shape):
        seen = states[groups == groups[row], column]
        assert merged[row, column] == (1 if 1 in seen else seen.min())


@pytest.mark.parametrize(
    ("states", "single", "counts"),
    [
        ([[1, 0], [0, 0], [1, 0]], True, [2, 0]),
        ([[1, 1], [0, 1]], False, [1, 2]),
        ([[1, 0], [0, -1]], False, [1, 0]),
    ],
)
def test_single_label_and_counts(states, single, counts):
    assert build_labels(states).single_label is single
    assert build_labels(states).counts.tolist() == counts


def test_a_map_joins_labels_and_keeps_the_rest_as_negatives():
    labels = build_one_hot("Leopards", "cat", "chair", "wild_cat")
    mapped = map_labels(labels, {"cat": ["Leopards", "wild_cat"], "dog": []}, None, None)
    assert get_positives(mapped) == {"cat": [0, 1, 3]}
    assert len(mapped) == 4
    assert map_labels(labels, {}, None, None) == labels


def test_positive_overrides_ignore_when_labels_are_merged():
    labels = build_labels([[1, -1], [0, -1]], ["bus", "car"])
    assert map_labels(labels, {"vehicle": ["bus", "car"]}) == build_labels([[1], [-1]], ["vehicle"])


def test_a_synset_stands_for_its_descendants(tmp_path):
    is_a = tmp_path / "is_a.txt"
    is_a.write_bytes(b"n1 n2\r\n\r\nn2\tn3\r\nn2 n4\r\nn4 n2\r\nn0 n1\r\nn0 n5\r\n")
    mapped = map_labels(build_one_hot("n0", "n3", "n4", "n5"), {"dog": ["n1"]}, str(is_a))
    assert get_positives(mapped) == {"dog": [1, 2]}

    is_a.write_text("n1 n2\nn2 domestic dog\n")
    with pytest.raises(DfisherError, match="Line 2"):
        map_labels(build_one_hot("n2"), {"dog": ["n1"]}, str(is_a))


def test_a_mapped_label_that_the_source_lacks_is_refused_with_near_matches():
    with pytest.raises(DfisherError, match="Did you mean 'airplanes'"):
        map_labels(build_one_hot("airplanes", "chair"), {"aeroplane": ["airplane"]})
    assert find_near_matches("car", ["car_side", "dog"]) == ["car_side"]
    assert find_near_matches("zebra", ["car_side", "dog"]) == []


def test_spellings_become_one_class_named_by_the_first_corpus():
    first = build_one_hot("café", "pottedplant")
    second = build_one_hot("Potted Plant", "cafe\u0301", "yak")
    unified, merged = unify_classes({"first": first, "second": second})
    assert unified["first"] == first
    assert get_positives(unified["second"]) == {"café": [1], "pottedplant": [0], "yak": [2]}
    assert merged == {"café": ["cafe\u0301"], "pottedplant": ["Potted Plant"]}


def test_separators_next_to_digits_keep_classes_distinct():
    labels = build_one_hot("-1", "1", "1-12", "11-2")
    assert unify_classes({"only": labels}) == ({"only": labels}, {})


@given(tables, st.integers(1, 3), st.randoms())
def test_the_cap_keeps_each_classes_lowest_priorities(states, cap, random):
    priority = np.array(random.sample(range(len(states)), len(states)), np.uint64) + np.uint64(
        2**63
    )
    expected = ~(states == 1).any(axis=1)
    for column in states.T:
        expected[sorted(np.flatnonzero(column == 1), key=priority.__getitem__)[:cap]] = True
    np.testing.assert_array_equal(cap_per_class(build_labels(states), cap, priority), expected)


def test_similar_labels_of_one_source_stay_distinct_in_every_source():
    first, second = build_one_hot("A", "A-", "Dog", "a"), build_one_hot("A", "dog", "Ａ")
    unified, merged = unify_classes({"first": first, "second": second})
    assert unified["first"] == first
    assert get_positives(unified["second"]) == {"A": [0], "Dog": [1], "Ａ": [2]}
    assert merged == {"Dog": ["dog"]}
    assert unify_classes({"x": build_one_hot("B"), "y": build_one_hot("B-")})[1] == {}


def test_a_class_map_is_literal():
    labels = build_one_hot("A", "A-", "a", "b")
    assert get_positives(map_labels(labels, {"top": ["A"]})) == {"top": [0]}
    assert get_positives(map_labels(labels, {"a": ["b"], "b": ["a"]})) == {"a": [3], "b": [2]}
    with pytest.raises(DfisherError, match="Did you mean 'b'"):
        map_labels(labels, {"low": ["B"]})
    sources = {"x": build_one_hot("cat"), "y": build_one_hot("Cat")}
    assert unify_classes(sources, ["Cat"])[1] == {"Cat": ["cat"]}
    assert unify_classes(sources, ["Cat", "cat"]) == (sources, {})


def test_display_names_are_short_and_unique():
    words = {"n1": "crane", "n2": "Crane, derrick", "n3": "tench, Tinca", "n4": "tench"}
    expected = {"n1": "crane (n1)", "n2": "Crane (n2)", "n3": "tench"}
    assert shorten_display_names(words, ["n1", "n2", "n3", "other"]) == expected
