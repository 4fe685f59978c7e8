"""Metrics, splits, score fusion and label issues."""
