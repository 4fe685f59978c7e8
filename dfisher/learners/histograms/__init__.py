"""The kernel SVM and the forests, which read all histogram channels together."""
