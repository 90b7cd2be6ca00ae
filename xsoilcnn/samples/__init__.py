"""Points, patches and target transforms."""
