"""Applies the config's rules: which analyzers get a study, and where their results go."""
