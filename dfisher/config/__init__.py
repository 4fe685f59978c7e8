"""Settings, presets and experiment files."""
