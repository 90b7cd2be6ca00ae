"""All of the families that imports torch. It is imported on first use, since torch is slow to load."""
