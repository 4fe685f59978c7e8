"""Artifacts, records and the file systems that hold them."""
