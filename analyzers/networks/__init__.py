"""The three published networks, and Grad-CAM."""
