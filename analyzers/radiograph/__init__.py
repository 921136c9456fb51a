"""Chest radiographs: reading them, checking what they show, choosing which to score, and scoring them."""
