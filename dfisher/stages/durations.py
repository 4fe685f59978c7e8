"""How long each stage of a run will take.

Encoding and linear fits are timed on this machine, from a few images. The other constants are the
seconds of one x86 core of 3 GHz.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from dfisher.audit.labels import compute_trained_fraction
from dfisher.config.settings import Settings
from dfisher.features.analysis_channels import list_analysis_channels
from dfisher.learners.ensemble import build_learners
from dfisher.learners.linear import LinearLearner
from dfisher.learners.out_of_fold import count_folds
from dfisher.learners.protocol import Cost, Learner, ProblemSize
from dfisher.learners.ridge import GramSolver, MomentSolver, choose_ridge_solver
from dfisher.learners.ridge.streaming import count_sampled_images
from dfisher.maths.linear.codes import BLOCK
from dfisher.maths.statistics.label_issues import MAX_FITTED_SCORES
from dfisher.maths.statistics.splits import count_held_out
from dfisher.report.class_exhibits import DETAILED_CLASS_COUNT
from dfisher.stages.selection import MIN_ESTIMATE_IMAGES
from dfisher.stages.studies import is_study_enabled
from dfisher.stages.vocabulary import build_em
from dfisher.storage.artifacts import Arrays

_START_UP_SECONDS, _REPORT_SECONDS = 3.5, 1.5  # importing, and loading the kernels
_FIT_LATENCY_SECONDS = 0.1  # scheduling and storing one small fit
_EM_STEPS = 30  # of the last batch's size, in all
_EM_SECONDS = 5e-11  # for a point, a Gaussian and a dimension
_PCA_SECONDS = 2.5e-6  # to read, project and shuffle a descriptor
_AUDIT_SECONDS = 4e-4  # for an image
_READ_SECONDS, _WRITE_SECONDS = 7e-10, 4e-9  # for a byte of vectors
_COSINE_SECONDS = 1.3e-9  # for a filled block of one row, with another row
_ALGEBRA_SECONDS = 5e-11  # for one float64 operation
_NOISE_MODEL_SECONDS = 2e-6  # for a score
_HEAT_MAPS_PER_CLASS, _HEAT_MAP_ENCODINGS = 7, 3
_SHORT_FIT_FRACTION = 0.5  # of a full fit's time
_CURVE_TRIALS, _UNIONS_PER_SOURCE = 3, 5


@dataclass(frozen=True)
class Workload:
    """What a run has left to do, and the measured cost of an image."""

    settings: Settings
    thread_count: int
    sizes: Mapping[str, ProblemSize]
    """Of each training source, without a sample."""
    union: ProblemSize | None
    untrained: Sequence[str]
    evaluation_count: int
    """The validation and test images."""
    pending: Mapping[str, int]
    """By corpus, the images to encode."""
    image_seconds: Mapping[str, float]
    """By corpus, to encode one image."""
    describe_seconds: float
    descriptor_count: float
    """Of one image, in all channels."""
    sample: Mapping[str, Arrays]
    """By channel, the arrays of a few images."""

    def estimate_seconds(self, *, needs_vocabulary: bool) -> dict[str, float]:
        """Return each stage's wall time."""
        encoding = sum(count * self.image_seconds[name] for name, count in self.pending.items())
        encoding += _WRITE_SECONDS * self._vector_bytes * sum(self.pending.values())
        seconds = {
            "vocabulary": self._estimate_vocabulary() if needs_vocabulary else 0,
            "encoding": encoding / self.thread_count,
        }
        if self.untrained or encoding:
            image_count = self._training_count + self.evaluation_count
            seconds |= {
                "audit": _AUDIT_SECONDS * image_count / self.thread_count,
                "training": self._estimate_training(),
                "labels and outliers": self._estimate_label_check(),
                "studies": self._estimate_studies(),
                "recommendations": self._estimate_recommendations(),
                "report": self._estimate_report(),
            }
        stages = {"start-up": _START_UP_SECONDS}
        return stages | {name: s * self.settings.study.seeds for name, s in seconds.items() if s}

    @cached_property
    def _training_count(self) -> int:
        return sum(size.image_count for size in self.sizes.values())

    @cached_property
    def _pooled_size(self) -> ProblemSize:
        return self.union or next(iter(self.sizes.values()))

    def _estimate_vocabulary(self) -> float:
        settings, seconds = self.settings, 0.0
        channels = [each for each in settings.channels.values() if each.has_vocabulary]
        image_count = min(settings.sample.images, self._training_count)
        descriptor_count = image_count * self.descriptor_count / len(settings.channels)
        for channel in channels:
            size = min(settings.sample.descriptors, descriptor_count)
            em = build_em(channel, image_count)
            point_count = _EM_STEPS * min(em.last_batch * em.gaussians, size)
            seconds += _EM_SECONDS * point_count * em.gaussians * channel.vocabulary.dimensions
            seconds += _PCA_SECONDS * size
        return (seconds + bool(channels) * image_count * self.describe_seconds) / self.thread_count

    def _estimate_training(self) -> float:
        def estimate_saved_fits(sizes: Sequence[ProblemSize]) -> float:
            """Unlike temporary fits, these take more partitions for idle threads."""
            sizes = [size._replace(thread_count=self.thread_count) for size in sizes]
            return self._estimate_fits(build_learners(self.settings), sizes, self.evaluation_count)

        sizes = [self.sizes[name] for name in self.untrained]
        seconds = estimate_saved_fits(sizes)
        if self.union and self.untrained:
            seconds += estimate_saved_fits([self.union])
        image_count = self._pooled_size.image_count
        if not self.evaluation_count and count_held_out(image_count) < MIN_ESTIMATE_IMAGES:
            fold_count = count_folds(image_count) * min(MIN_ESTIMATE_IMAGES / image_count, 1)
            seconds += self._estimate_trials([self._pooled_size] * math.ceil(fold_count), 0)
        return seconds

    def _estimate_label_check(self) -> float:
        if self.settings.study.labels is False or not self._analysis_learners:
            return 0
        count, length = self._training_count, self._vector_length
        seconds = _READ_SECONDS * self._vector_bytes * count / self.thread_count  # outliers
        seconds += _NOISE_MODEL_SECONDS * sum(
            min(size.image_count * size.class_count, MAX_FITTED_SCORES)
            for size in self.sizes.values()
        )
        if self._solver is GramSolver:
            cell_count = count * (count / 2 + self.evaluation_count * bool(self.union))
            gram_seconds = _COSINE_SECONDS * cell_count * self._filled_blocks / self.thread_count
            return seconds + gram_seconds + _ALGEBRA_SECONDS * count**3
        if self._solver is MomentSolver:
            return seconds + _ALGEBRA_SECONDS * 2 * count * length**2 / self.thread_count
        fraction = compute_trained_fraction(count, self._pooled_size.class_count)
        fold = self._pooled_size._replace(image_count=self._count_sampled(fraction) // 2)
        return seconds + self._estimate_short_fits([fold] * 2, count // 2)

    def _estimate_studies(self) -> float:
        settings, sizes = self.settings, list(self.sizes.values())
        halves = []
        if settings.test and is_study_enabled(settings, "curves", sizes):
            halves += [(size, 2 ** (1 + i)) for size in sizes for i in range(_CURVE_TRIALS)]
        if settings.test and self.union and is_study_enabled(settings, "equal_size", sizes):
            halves += [(min(sizes), 1)] * len(sizes)
        trials = [size._replace(image_count=size.image_count // n + 1) for size, n in halves]
        return self._estimate_trials(trials, self.evaluation_count)

    def _estimate_recommendations(self) -> float:
        if not (self.union and self._analysis_learners):
            return 0
        source_count = len(self.sizes)
        if self._solver in (GramSolver, MomentSolver):
            order = self._training_count if self._solver is GramSolver else self._vector_length
            solve_seconds = _ALGEBRA_SECONDS * order**3 / 3 + _FIT_LATENCY_SECONDS
            return _UNIONS_PER_SOURCE * source_count * solve_seconds / self.thread_count
        judged = self._count_sampled(1 / source_count)
        judged //= source_count if self.settings.baseline else 1
        counts = [judged] * 3 * source_count + [self._count_sampled(0)] * source_count
        sizes = [self.union._replace(image_count=count) for count in counts]
        return self._estimate_short_fits(sizes, self.evaluation_count * 3 // 4)

    def _estimate_report(self) -> float:
        class_count = min(self._pooled_size.class_count, DETAILED_CLASS_COUNT)
        encodings = class_count * _HEAT_MAPS_PER_CLASS * _HEAT_MAP_ENCODINGS
        return _REPORT_SECONDS + encodings * max(self.image_seconds.values()) / self.thread_count

    def _estimate_trials(self, sizes: Sequence[ProblemSize], scored_count: int) -> float:
        """Trials reuse C, and hold no image out."""
        learners = [
            replace(each, c=1) if isinstance(each, LinearLearner) else each
            for each in build_learners(self.settings)
        ]
        return self._estimate_fits(learners, sizes, scored_count, _SHORT_FIT_FRACTION)

    def _estimate_short_fits(self, sizes: Sequence[ProblemSize], scored_count: int) -> float:
        return self._estimate_fits(
            self._analysis_learners, sizes, scored_count, _SHORT_FIT_FRACTION
        )

    def _estimate_fits(
        self,
        learners: Sequence[Learner],
        sizes: Sequence[ProblemSize],
        scored_count: int,
        fraction: float = 1,
    ) -> float:
        """Return the wall time of fitting each learner at each size, and then scoring with it."""
        costs = [self._estimate_cost(learner, size) for learner in learners for size in sizes]
        seconds = _READ_SECONDS * self._vector_bytes * scored_count * len(sizes) / self.thread_count
        for cost in costs:
            # Fits of one task run side by side; the others, in turn.
            task_count = min(
                len(costs) if cost.task_count == 1 else cost.task_count, self.thread_count
            )
            seconds += (fraction * cost.seconds + _FIT_LATENCY_SECONDS) / task_count
            seconds += cost.scoring_seconds * scored_count / self.thread_count
        return seconds

    def _estimate_cost(self, learner: Learner, size: ProblemSize) -> Cost:
        if (learner, size) not in self._costs:
            timed = size._replace(is_timed=True, sample=self.sample)
            self._costs[learner, size] = learner.estimate_cost(self.settings, timed)
        return self._costs[learner, size]

    def _count_sampled(self, fraction: float) -> int:
        return sum(count_sampled_images(size.image_count, fraction) for size in self.sizes.values())

    @cached_property
    def _costs(self) -> dict[tuple[Learner, ProblemSize], Cost]:
        return {}

    @cached_property
    def _analysis_learners(self) -> list[LinearLearner]:
        return [LinearLearner(channel, 1, 1) for channel in list_analysis_channels(self.settings)]

    @cached_property
    def _solver(self) -> type:
        counts = self._training_count, self.evaluation_count
        return choose_ridge_solver(self.settings, *counts, self._vector_length)

    @cached_property
    def _vector_length(self) -> int:
        return BLOCK * sum(
            int(self.sample[each.channel]["blocks"]) for each in self._analysis_learners
        )

    @cached_property
    def _filled_blocks(self) -> float:
        arrays = (self.sample[each.channel] for each in self._analysis_learners)
        return sum(len(each["scales"]) / len(each["filled"]) for each in arrays)

    @cached_property
    def _vector_bytes(self) -> float:
        arrays = (self.sample[each.channel] for each in self._analysis_learners)
        return sum(each["codes"].nbytes / len(each["filled"]) for each in arrays)
