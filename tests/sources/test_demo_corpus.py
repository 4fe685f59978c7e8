from dfisher.demo import draw_corpus
from dfisher.sources.listing import list_source


def test_the_demo_corpus_is_the_same_every_time_and_is_not_rewritten(tmp_path):
    corpus = draw_corpus(tmp_path)
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.jpg")}
    assert draw_corpus(tmp_path) == corpus
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.jpg")} == stamps

    classes = {name: list_source(source).labels.classes for name, source in corpus.train.items()}
    assert classes["field"] == classes["studio"] == list_source(corpus.test).labels.classes
    assert set(classes["field"]) - set(classes["web"]) == {"boat"}
