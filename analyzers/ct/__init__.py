"""What the CT analyzers share: choosing scans, judging their fitness, and measuring lungs."""
