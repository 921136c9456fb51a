"""Lung segmentation in chest CT. Start at `segmentation.find_lungs`."""
