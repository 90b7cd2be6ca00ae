"""What a seed will cost to map, from counted operations, so that a run's summary is the same on any machine."""

# Nanoseconds on one core with AVX-512, which docs/performance.md compares with timed maps.
MULTIPLY_ADD, ACTIVATION, TREE_STEP = 0.0085, 0.6, 1.5


def map_cost(multiply_adds: float = 0, activations: float = 0, tree_steps: float = 0) -> float:
    """Core seconds for a million cells, from the work for each.

    >>> map_cost(multiply_adds=100_000, activations=250)
    1.0
    """
    return round((MULTIPLY_ADD * multiply_adds + ACTIVATION * activations + TREE_STEP * tree_steps) / 1000, 3)
