"""Finding copies of an image."""
