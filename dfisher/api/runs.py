"""A run from Python: whole, or stage by stage."""

import copy
import functools
import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

lazy import pandas as pd
lazy from distributed import Client

from dfisher.api.model import Model
from dfisher.api.results import Results
from dfisher.audit.decisions import Decisions, apply_decisions, read_decisions
from dfisher.audit.issues import IssueTable
from dfisher.comparison import EvaluationScores
from dfisher.comparison.outputs import TrainingOutputs
from dfisher.comparison.training_sets import build_source_sets
from dfisher.config.experiment import resolve_settings
from dfisher.config.settings import Settings
from dfisher.dataset.corpus import Corpora, EncodedCorpus
from dfisher.dataset.image_table import ImageTable
from dfisher.dataset.manifests import get_manifest_name
from dfisher.errors import CorruptArtifactError, DfisherError, WorkerCrashError
from dfisher.execution.cluster import Cluster
from dfisher.execution.context import Context
from dfisher.execution.dask_executor import DaskExecutor
from dfisher.execution.preflight import WorkerRequirements, get_example_url
from dfisher.execution.progress import show_progress
from dfisher.features.networks import has_network
from dfisher.features.vocabulary import Vocabulary
from dfisher.learners.ensemble import TrainedModel
from dfisher.report.issue_files import resolve_issues
from dfisher.report.plan import Plan, Resources
from dfisher.stages.audit import audit_images
from dfisher.stages.encoding import encode_corpora, identify_corpus
from dfisher.stages.evaluation import compare_sources, gather_scores
from dfisher.stages.listing import build_labels_key, list_corpora
from dfisher.stages.planning import estimate_run_cost, open_dry_run, validate_run_cost
from dfisher.stages.recommendation import recommend_sources
from dfisher.stages.reporting import build_result_files
from dfisher.stages.sample import Sample, extract_sample, plan_samples
from dfisher.stages.selection import select_model, train_candidates
from dfisher.stages.studies import run_studies
from dfisher.stages.training import train_models, validate_sources
from dfisher.stages.vocabulary import fit_vocabularies
from dfisher.storage.filesystems import StorageOptions, normalise_url
from dfisher.storage.inventory import invalidate_corrupt_artifacts, write_inventory
from dfisher.storage.publishing import RUN_MODEL, publish_outputs
from dfisher.storage.records import serialise_record, validate_output_directory
from dfisher.storage.store import Store

type Source = str | os.PathLike[str] | pd.DataFrame | Mapping[str, Any]

_log = logging.getLogger(__name__)


def _cache_stage[T](method: Callable[[Run], T]) -> Callable[[Run], T]:
    """Do a stage at most once. The outermost call shows progress and recovers from failures."""

    @functools.wraps(method)
    def run_once(run: Run) -> T:
        if method.__name__ not in run._done:
            run._done[method.__name__] = run.attempt(method)
        return run._done[method.__name__]

    return run_once


class Run:
    """An experiment and the directory or URL that holds its work.

    Each stage first does those before it, and none redoes what is stored. Settings are laid over
    one another: the ``preset``, the TOML file ``config``, ``settings`` (nested, or with dotted
    keys), and the sources given here.

    Tasks go to ``client``, or to the ``scheduler`` named, or else to a local cluster of ``workers``
    processes, which starts when first needed. Use ``with``, or :meth:`close`, to stop it.
    """

    _TRAINS_SOURCES = True

    def __init__(
        self,
        out: str | os.PathLike[str],
        *,
        train: Mapping[str, Source] | None = None,
        val: Source | None = None,
        test: Source | None = None,
        baseline: str | Sequence[str] | None = None,
        decisions: str | os.PathLike[str] | None = None,
        preset: str | None = None,
        config: str | os.PathLike[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        storage_options: StorageOptions = None,
        client: Client | None = None,
        workers: int | None = None,
        scheduler: str | None = None,
        progress: bool = True,
    ) -> None:
        named = {"train": train, "val": val, "test": test, "baseline": baseline, "preset": preset}
        named |= {"decisions": decisions, "storage_options": storage_options}
        given = {key: value for key, value in named.items() if value is not None}
        self._resolve = functools.partial(resolve_settings, settings or {}, given, config=config)
        self.settings = self._resolve()
        if not self.settings.train:
            raise DfisherError("There is nothing to train on. Name a source: --train NAME=SOURCE.")
        self.store = Store(normalise_url(out), self.settings.storage_options)
        descriptors = (channel.build_descriptor() for channel in self.settings.channels.values())
        self._executor = DaskExecutor(Cluster(client, scheduler, workers, has_network(descriptors)))
        self.context = Context(self.store, self.settings, self._executor)
        self._remote, self._workers = bool(client or scheduler), workers
        self._progress, self._busy = progress, False
        self._done: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the local cluster, if one was started. A client that was given stays open."""
        self._executor.cluster.close()

    def vary(self, settings: Mapping[str, Any]) -> Self:
        """This run with some settings changed. The two share stored work and a cluster."""
        other = copy.copy(self)
        other._resolve = functools.partial(self._resolve, settings)
        other.settings, other._busy, other._done = other._resolve(), False, {}
        other.context = Context(self.store, other.settings, self._executor)
        return other

    def attempt[T](self, work: Callable[[Run], T]) -> T:
        """Call ``work(self)`` as a stage: with progress, and recovery from failures."""
        return work(self) if self._busy else self._run_with_recovery(work)

    def plan(self) -> Plan:
        """Estimate the disk, memory and time of what is left to do. Nothing is written."""
        validate_output_directory(self.store)
        resources = Resources.from_cluster(
            self._executor.cluster.client if self._remote else None, self._workers
        )
        with open_dry_run(self.context) as context:
            validate_sources(self.settings, corpora := list_corpora(context, self.store))
            return estimate_run_cost(context, corpora, self.store, resources)

    @_cache_stage
    def list_images(self) -> Corpora:
        """List each source into its stored manifest."""
        return self._list_corpora(require_labels=True)

    @_cache_stage
    def sample(self) -> dict[str, Sample]:
        """Extract each channel's sample of descriptors into Zarr."""
        self._read_decisions()  # A mistake in the file is reported before any image is read.
        samples = plan_samples(self.context, self.list_images())
        extract_sample(self.context, list(samples.values()))
        return samples

    @_cache_stage
    def fit_vocabularies(self) -> dict[str, Vocabulary]:
        """Fit each channel's PCA and mixture."""
        return fit_vocabularies(self.context, self.sample())

    @_cache_stage
    def encode(self) -> dict[str, EncodedCorpus]:
        """Encode every corpus: the training sources, ``val`` and ``test``."""
        vocabularies, corpora = self.fit_vocabularies(), self.list_images()
        validate_run_cost(self.context, corpora, vocabularies, self._TRAINS_SOURCES)
        return encode_corpora(self.context, corpora.by_name, vocabularies)

    def audit(self) -> dict[str, pd.DataFrame]:
        """Find each corpus's unreadable images, leaks, duplicates and placeholders.

        This needs no labels, and computes no vocabulary or vectors.
        """
        frame = resolve_issues(*self._audit_identities()).to_pandas()
        return {name: frame[frame["source"] == name] for name in self.settings.corpora}

    @_cache_stage
    def train(self) -> dict[str, TrainedModel]:
        """Train each source's classifiers."""
        validate_sources(self.settings, self.list_images())
        return train_models(self.context, build_source_sets(self.settings, *self._audit_images()))

    def evaluate(self) -> Results:
        """Fuse and compare the sources, and write the model, the results and the report."""
        return self._finish_run()[1]

    @property
    def model(self) -> Model:
        """The model trained with this run's settings. Asking for it finishes the run."""
        return self._finish_run()[0]

    @_cache_stage
    def _finish_run(self) -> tuple[Model, Results]:
        outputs = self._collect_outputs()
        candidates = train_candidates(outputs)
        all_scores = gather_scores(candidates.outputs)
        scores = all_scores.select_models(list(outputs.trained))
        comparison = compare_sources(self.context, scores, self._repeat_over_seeds())
        selection = select_model(candidates, all_scores, comparison)
        names = [*outputs.trained, *selection.model.fusion.sources]
        ensembles = {name: candidates.outputs.trained[name].model for name in names}
        models, vocabularies = self.context.models, self.fit_vocabularies()
        model = Model(
            models,
            self.settings,
            vocabularies,
            ensembles,
            comparison.fusion,
            scores.classes,
            selection.model,
        )
        studies, notes = run_studies(outputs, scores), self.list_images().notes
        advice = recommend_sources(outputs, studies.label_issues, selection.summary.at_chance)
        summary, files = build_result_files(
            candidates.outputs,
            model.channels,
            scores,
            comparison.findings,
            selection,
            studies,
            advice,
            notes,
        )
        files = {RUN_MODEL: serialise_record(record := model.to_json()), **files}
        # As if it were loaded: a model goes to workers, and must not carry the sources' DataFrames.
        model = replace(model, settings=Settings(**record["settings"]))
        write_inventory(self.store, self.context.records)
        return model, Results(publish_outputs(self.store, files, self._build_record()), summary)

    def _list_corpora(self, require_labels: bool) -> Corpora:
        corpora = list_corpora(self.context, require_labels=require_labels)
        invalidate_corrupt_artifacts(self.store)
        files = {
            f"the source {name}": get_example_url(corpus.manifest.table, corpus.present)
            for name, corpus in corpora.by_name.items()
        }
        self._executor.cluster.set_requirements(
            WorkerRequirements(files, self.store, self.settings.storage_options)
        )
        return corpora

    @_cache_stage
    def _read_decisions(self) -> Decisions:
        return self._locate_decisions(self.list_images())

    def _locate_decisions(self, corpora: Corpora) -> Decisions:
        url, options = self.settings.decisions, self.settings.storage_options
        return read_decisions(url, corpora.by_name, options) if url else {}

    @_cache_stage
    def _build_table(self) -> ImageTable:
        return ImageTable.from_corpora(
            self.list_images().by_name, self.encode(), self.settings.views
        )

    @_cache_stage
    def _audit_images(self) -> tuple[ImageTable, IssueTable]:
        table, issues = audit_images(self.context, self._build_table())
        return apply_decisions(table, issues, self._read_decisions())

    @_cache_stage
    def _audit_identities(self) -> tuple[ImageTable, IssueTable]:
        corpora = self._done.get("list_images") or self._list_corpora(require_labels=False)
        decisions = self._locate_decisions(corpora)
        identified = {n: identify_corpus(self.context, c) for n, c in corpora.by_name.items()}
        table = ImageTable.from_corpora(corpora.by_name, identified, self.settings.views)
        return apply_decisions(*audit_images(self.context, table), decisions)

    def _collect_outputs(self) -> TrainingOutputs:
        trained = self.train()
        return TrainingOutputs(self.context, *self._audit_images(), trained)

    def _repeat_over_seeds(self) -> list[EvaluationScores]:
        """Return the scores under further seeds, each with its own vocabulary and splits."""
        repeats = []
        for step in range(1, self.settings.study.seeds if self.settings.test else 0):
            other = self.vary({"seed": self.settings.seed + step})
            other._busy, other._done = True, {"list_images": self.list_images()}
            other.context = replace(self.context, settings=other.settings)
            repeats.append(gather_scores(other._collect_outputs()))
        return repeats

    def _build_record(self) -> dict[str, Any]:
        corpora = {
            name: {
                "source": corpus.source,
                "images": int(corpus.present.sum()),
                "classes": len(corpus.labels.classes),
                "skipped": len(self.encode()[name].skipped),
                "manifest": get_manifest_name(self.settings.corpora[name].source),
                "labels": build_labels_key(corpus).directory,
                "vectors": {c: self.encode()[name].directories[c] for c in self.settings.channels},
            }
            for name, corpus in self.list_images().by_name.items()
        }
        return {
            "complete": True,
            "settings": self.settings.model_dump(mode="json"),
            "corpora": corpora,
            "vocabulary_sources": sorted({n for s in self.sample().values() for n in s.manifests}),
            "folders": sorted(self.context.records),
        }

    def _run_with_recovery[T](self, method: Callable[[Run], T]) -> T:
        retry_counts: Counter[str] = Counter()
        self._busy = True
        try:
            with show_progress(self._progress) as self.context.progress:
                while True:
                    try:
                        return method(self)
                    except CorruptArtifactError as error:
                        retry_counts[error.url] += 1
                        if retry_counts[error.url] > 2:  # The storage corrupts it every time.
                            raise
                        _log.warning("%s is corrupt (%s): recomputing it", error.url, error.fault)
                        self.store.invalidate(error.url.removeprefix(f"{self.store.url}/"))
                        self._done = {k: v for k, v in self._done.items() if k == "list_images"}
                    except WorkerCrashError:
                        retry_counts["workers"] += 1
                        if retry_counts["workers"] > 1:
                            raise
                        _log.warning("Too many workers have crashed: resuming from what is stored")
                    self._executor.cancel_all()
        except BaseException:
            self._executor.cancel_all()
            raise
        finally:
            self._busy = False


def run(out: str | os.PathLike[str], **arguments: Any) -> Results:
    """Do or resume a whole run. The arguments are those of :class:`Run`."""
    with Run(out, **arguments) as whole:
        return whole.evaluate()
