"""Comparison of sources: from stored scores to the fusion, Table 4 and a verdict."""

lazy from dfisher.comparison.findings import Findings
lazy from dfisher.comparison.scores import EvaluationScores, LabelledScores, ValidationScores
lazy from dfisher.comparison.table import Comparison, compare

__all__ = [
    "Comparison",
    "EvaluationScores",
    "Findings",
    "LabelledScores",
    "ValidationScores",
    "compare",
]
