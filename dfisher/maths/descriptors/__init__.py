"""The descriptor protocol, dense SIFT and colour statistics."""
