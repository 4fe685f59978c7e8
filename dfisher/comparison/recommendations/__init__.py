"""What to train one model on: which sources to add, and which of their images."""
