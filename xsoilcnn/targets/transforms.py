"""Re-exports from `scales`, `compositions` and `kinds`. Import from those modules instead."""

from xsoilcnn.targets.compositions import TEXTURE, from_log_ratios, to_centred, to_log_ratios
from xsoilcnn.targets.kinds import MIN_ROWS, TargetSet
from xsoilcnn.targets.scales import Clamp, ScaleName, Transform, TransformName

__all__ = [
    "MIN_ROWS",
    "TEXTURE",
    "Clamp",
    "ScaleName",
    "TargetSet",
    "Transform",
    "TransformName",
    "Transforms",
    "from_log_ratios",
    "to_centred",
    "to_log_ratios",
]

Transforms = TargetSet  # RENAMED
