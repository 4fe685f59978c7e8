"""PCA, the Gaussian mixture and the Fisher vector (Perronnin et al. 2010)."""
