"""The image table of a run, and the training sets that are masks over it."""
