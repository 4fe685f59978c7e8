"""Classifiers, and the learners that fit them to a training set."""
