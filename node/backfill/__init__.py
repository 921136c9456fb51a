"""Back-fills: earlier studies, fetched from a peer while the node has no new work."""
