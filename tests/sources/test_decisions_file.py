import unicodedata
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from dfisher.audit.decisions import Decision, read_decisions


@pytest.mark.parametrize(("stored", "typed"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_decisions_match_paths_whatever_the_form_of_their_accents(tmp_path, stored, typed):
    images = [f"{tmp_path}/cafe.jpg", unicodedata.normalize(stored, f"{tmp_path}/café.jpg")]
    corpus = SimpleNamespace(
        manifest=SimpleNamespace(table=pa.table({"image": images})),
        labels=SimpleNamespace(classes=()),
        present=np.ones(2, bool),
        capped=pa.array([], pa.string()),
    )
    path = tmp_path / "decisions.csv"
    path.write_text(unicodedata.normalize(typed, "image,decision\ncafé.jpg,drop\n"))
    decisions = read_decisions(str(path), {"web": corpus}, None)
    assert decisions == {("web", 1): Decision("drop", frozenset())}
