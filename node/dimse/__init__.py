"""C-ECHO and C-STORE, in and out."""
