"""The settings, each declared once with its type, default and meaning. `run` has the top level."""
