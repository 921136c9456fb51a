"""Models as folders: what they are for, their cards, and scoring with them."""
