"""What arrived, what is to be done, what was found and what was sent. The only queue."""
