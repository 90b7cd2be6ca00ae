"""Support that knows nothing of soil: checks, display, storage, workers."""
