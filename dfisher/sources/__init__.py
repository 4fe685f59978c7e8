"""Sources of images: listing, labels, manifests and decoding."""
