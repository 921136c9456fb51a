"""The worker processes that analyse studies, and the threads that give them jobs."""
