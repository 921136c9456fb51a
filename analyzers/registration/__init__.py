"""Mass-preserving registration of expiration to inspiration. It needs only torch and numpy."""
