"""The first stage: list each source, and align its labels with its stored manifest."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from dfisher.config.settings import Settings, SourceSettings
from dfisher.dataset.corpus import Corpora, Corpus, fingerprint_labels
from dfisher.dataset.manifests import ManifestRegistry
from dfisher.errors import DfisherError, MissingLabelsError, redact_url
from dfisher.execution.context import CacheKey, Context
from dfisher.execution.executor import map_archives_on_workers
from dfisher.sources.capping import cap_listing
from dfisher.sources.classes import (
    check_class_sizes,
    find_near_matches,
    map_labels,
    rename_classes,
    shorten_display_names,
    unify_classes,
)
from dfisher.sources.columns import MissingColumnError
from dfisher.sources.labels import Labels
from dfisher.sources.listing import Listing, list_source
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.records import initialise_run, validate_output_directory
from dfisher.storage.store import Store

_MAX_LISTED = 20

_log = logging.getLogger(__name__)


def list_corpora(
    context: Context, run: Store | None = None, require_labels: bool = True
) -> Corpora:
    """List every source. Nothing is stored until all have been found.

    In a dry run, ``run`` is the real store. Without ``require_labels``, the corpora can be audited
    but not necessarily trained on.
    """
    validate_output_directory(context.store)
    options = context.settings.storage_options
    listings: dict[str, Listing] = {}
    indexes, map_archives = {}, partial(map_archives_on_workers, context.executor)
    for name, source in context.settings.corpora.items():
        context.progress("Listing images", len(listings), len(context.settings.corpora))
        indexes[name] = context.store.read_table(_get_index_name(source))
        list_images = partial(
            list_source, source.data, options, index=indexes[name], map_archives=map_archives
        )
        try:
            listings[name] = list_images()
        except MissingLabelsError, MissingColumnError:
            if require_labels:
                raise
            listings[name] = list_images(labelled=False)
    unified, merged = _resolve_classes(context.settings, listings, require_labels)
    for name, spellings in merged.items():
        _log.info("Taking %s as one class, %r", " and ".join(map(repr, spellings)), name)

    uncovered = _report_uncovered_classes(unified, context.settings.train) if require_labels else []

    initialise_run(context.store)
    sources = [source.source for source in context.settings.corpora.values()]
    corpora, manifests = {}, ManifestRegistry(context, sources, run or context.store)
    for name, listing in listings.items():
        source = context.settings.corpora[name]
        if listing.index is not None and not listing.index.equals(indexes[name]):
            context.store.write_table(_get_index_name(source), listing.index)
        listing, capped = replace(listing, labels=unified[name]), listing.images["image"][:0]
        if source.cap and name not in ("val", "test"):
            listing, capped = cap_listing(listing, source.cap, context.settings.seed)
        manifest, listed = manifests.update_manifest(name, source.source, listing.images)
        holdout = manifest.present & (False if listing.holdout is None else listing.holdout[listed])
        labels = listing.labels.take(listed)
        corpora[name] = Corpus(
            name, redact_url(source.source), manifest, labels, holdout, listing.collection, capped
        )
        _store_labels(context, corpora[name])
    context.progress("Listing images", len(listings), len(listings))
    return Corpora(
        corpora, uncovered + _describe_merged_classes(merged) + _report_ignored_files(listings)
    )


def _resolve_classes(
    settings: Settings, listings: Mapping[str, Listing], check_sizes: bool
) -> tuple[dict[str, Labels], dict[str, list[str]]]:
    """Apply class maps and display names, then merge spellings as ``unify_classes`` does."""
    words = {**listing.display_names for listing in listings.values()}
    names = shorten_display_names(words, {*each.labels.classes for each in listings.values()})
    targets = {**source.classes for source in settings.corpora.values()}
    names = {label: name for label, name in names.items() if label not in targets}
    labels = {}
    for name, source in settings.corpora.items():
        options = settings.storage_options
        mapped = map_labels(listings[name].labels, source.classes, source.is_a, options, names)
        labels[name] = rename_classes(mapped, names)
        if check_sizes and name in settings.train:
            check_class_sizes(labels[name], source.source)
    return unify_classes(labels, targets)


def _report_ignored_files(listings: Mapping[str, Listing]) -> list[str]:
    notes = []
    for name, listing in listings.items():
        counts = [
            f"{n:,} {suffix or 'with no extension'}" for suffix, n in listing.ignored_files.items()
        ]
        if counts:
            notes.append(
                f"Files of {name} that were passed over: {', '.join(counts[:_MAX_LISTED])}."
            )
            _log.warning("%s", notes[-1])
    return notes


def _get_index_name(source: SourceSettings) -> str:
    return f"manifests/index-{compute_fingerprint(source.source)}.parquet"


def _describe_merged_classes(merged: Mapping[str, list[str]]) -> list[str]:
    shown = [" = ".join([kept, *others]) for kept, others in list(merged.items())[:_MAX_LISTED]]
    more = f", and {len(merged) - len(shown):,} more" * (len(merged) > len(shown))
    return [f"Spellings taken as one class: {', '.join(shown)}{more}."] if merged else []


def _report_uncovered_classes(labels: Mapping[str, Labels], sources: Iterable[str]) -> list[str]:
    """Report the test classes that no source has, before any time is spent on encoding."""
    if "test" not in labels:
        return []
    tested = [c for c, n in zip(labels["test"].classes, labels["test"].counts, strict=True) if n]
    known = {name for source in sources for name in labels[source].classes}
    untested, missing = sorted(known - set(tested)), [name for name in tested if name not in known]
    if not missing:
        return []
    shown = [
        f"{name!r} (is it {' or '.join(map(repr, near))}?)" if near else repr(name)
        for name, near in (
            (name, find_near_matches(name, untested)) for name in missing[:_MAX_LISTED]
        )
    ]
    more = f", and {len(missing) - len(shown):,} more" * (len(missing) > len(shown))
    note = (
        f"No source has these test classes: {', '.join(shown)}{more}. If a source calls them "
        'something else, map its labels: --set train.NAME.classes.CLASS="LABEL".'
    )
    if len(missing) == len(tested):
        raise DfisherError(f"There would be nothing to score. {note}")
    _log.warning("%s", note)
    return [note]


def build_labels_key(corpus: Corpus) -> CacheKey:
    inputs = {"source": corpus.origin, "labels": fingerprint_labels(corpus.labels)}
    return CacheKey("labels", {**inputs, "masks": compute_fingerprint(_get_masks(corpus))})


def read_labels(store: Store, artifact: str) -> tuple[Labels, np.ndarray, np.ndarray]:
    """Return a corpus's stored labels, and its masks ``present`` and ``holdout``."""
    arrays, classes = store.read(artifact), store.read_metadata(artifact)["classes"]
    entries = (arrays[key] for key in ("rows", "columns", "states"))
    labels = Labels.from_entries(len(arrays["present"]), classes, *entries)
    return labels, arrays["present"], arrays["holdout"]


def _get_masks(corpus: Corpus) -> dict[str, np.ndarray]:
    return {"present": corpus.present, "holdout": corpus.holdout}


def _store_labels(context: Context, corpus: Corpus) -> None:
    """Keep the labels as they were, so that the run explains itself once the source has moved."""

    entries = corpus.labels.states.tocoo()
    arrays = {"rows": entries.row, "columns": entries.col, "states": entries.data}
    key, label = build_labels_key(corpus), f"Listing {corpus.name}"
    context.cache_arrays(
        label, key, lambda: arrays | _get_masks(corpus), classes=corpus.labels.classes
    )
