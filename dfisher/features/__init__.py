"""From pixels to stored vectors: descriptors, vocabularies and encoders."""
