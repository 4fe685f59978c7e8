"""Random forests and ferns on pyramid histograms (Bosch et al. 2007, sections 3.2 to 3.4)."""
