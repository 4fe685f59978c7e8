"""A run's results as HTML: one self-contained page, and its core as Jupyter output."""

lazy from dfisher.report.page import render_notebook, render_page

__all__ = ["render_notebook", "render_page"]
