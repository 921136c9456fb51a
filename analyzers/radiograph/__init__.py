"""Chest radiographs: reading them, telling what they show, and choosing which to score."""
