"""Pyramid histograms of visual words and edges, and the kernel SVM on them (Bosch et al. 2007)."""
