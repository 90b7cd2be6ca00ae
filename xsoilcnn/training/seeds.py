"""The seeds that a search or an ensemble trains."""

from collections.abc import Iterable, Sequence

from xsoilcnn._checks import whole_number
from xsoilcnn.learners.protocol import Learner

# A count, or the seeds themselves.
Seeds = int | Iterable[int]


def consecutive_seeds(random_state: int, count: int) -> tuple[int, ...]:
    first = whole_number("random_state", random_state, 0)
    return tuple(range(first, first + whole_number("The number of seeds", count)))


def as_seeds(seeds: Seeds, first: int) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(consecutive_seeds(first, seeds))
    listed = [whole_number("A seed", seed, 0) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds must be a count, or a list of different seeds, not {listed}.")
    return listed


def seeds_for(learner: Learner, seeds: Sequence[int]) -> Sequence[int]:
    return seeds if learner.is_random else seeds[:1]
