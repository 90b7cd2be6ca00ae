"""Model families behind one protocol, which `protocol` defines. NumPy in, NumPy out.

A built-in family is a module here and a line below, which gives it a name for ``model=``.
"""

from xsoilcnn.learners.cnn import CNN
from xsoilcnn.learners.forest import ContextForest, RandomForest
from xsoilcnn.learners.kernel_ridge import KernelRidge
from xsoilcnn.learners.mlp import MLP
from xsoilcnn.learners.registry import register_built_in
from xsoilcnn.learners.stack import Stack

register_built_in("auto", Stack())
register_built_in("cnn", CNN.with_context())
register_built_in("mlp", MLP())
register_built_in("rf", RandomForest())
register_built_in("context_forest", ContextForest())
register_built_in("kernel_ridge", KernelRidge())
register_built_in("soilcnn", CNN())
