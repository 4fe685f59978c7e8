"""The classes and functions that ``dfisher`` exports."""
