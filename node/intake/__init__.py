"""Storing received objects, whether they came by C-STORE, STOW-RS, an upload or a back-fill."""
