"""Sending results and notices to their destinations."""
