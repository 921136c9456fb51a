"""Analysing folders of studies into an output folder."""
