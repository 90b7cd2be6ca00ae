"""The covariance families of Celeux and Govaert (1995), under mclust's names.

A component's covariance is volume × axes · shape · axesᵀ. A family's three letters say whether the volume, the shape
and the axes are Equal between components, Variable, or the Identity.
"""

from collections.abc import Iterable

from xsoilcnn._checks import as_names, require_known

FAMILIES = ("EII", "VII", "EEI", "VEI", "EVI", "VVI", "EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV")
UNIVARIATE = ("E", "V")
IDENTITY, EQUAL, VARIABLE = range(3)


def constraints(family: str) -> tuple[int, int, int]:
    """The volume, shape and axes as kernels take them."""
    volume, shape, axes = map("IEV".index, family.ljust(3, "I"))
    return volume, shape, axes


def count_parameters(family: str, components: int, features: int) -> int:
    """The free proportions, means and covariance terms.

    >>> count_parameters("VVV", 9, 8), count_parameters("E", 3, 1)
    (404, 6)
    """
    copies = {IDENTITY: 0, EQUAL: 1, VARIABLE: components}
    sizes = 1, features - 1, features * (features - 1) // 2
    covariances = sum(copies[rule] * size for rule, size in zip(constraints(family), sizes, strict=True))
    return components - 1 + components * features + covariances


def choose_families(families: str | Iterable[str] | None, rows: int, features: int) -> tuple[str, ...]:
    """The families to try. With one feature only the volume is left, so "VVI" means "V"."""
    if families is None:
        return UNIVARIATE if features == 1 else FAMILIES if rows > features else FAMILIES[:6]
    names = as_names(families)
    if not names:
        raise ValueError("families is empty. Name at least one, such as 'EEE', or pass None for all.")
    require_known(names, FAMILIES + UNIVARIATE * (features == 1), "covariance family")
    return tuple(dict.fromkeys(name[0] if features == 1 else name for name in names))


def same_model(family: str, components: int) -> str:
    """The family's simplest spelling: for one component, nothing can vary."""
    return family.replace("V", "E") if components == 1 else family
