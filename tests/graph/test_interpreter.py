"""The front ends' interpreter, where no model is needed to show its behaviour."""

import numpy as np

from lapilli.frontend.graph import Node, Operator, Value
from lapilli.frontend.interpreter import ConstantFolder


class Identity(Node):
    def apply(self, operands, call):
        return operands


def test_arrays_with_the_same_bytes_and_other_types_are_not_taken_for_each_other():
    node = Identity("node", Operator("Identity", np.asarray), (Value("x"),), (Value("y"),))
    constants = ConstantFolder()
    for array in (np.ones(1, np.float32), np.ones(1, np.float32).view(np.int32)):
        assert constants.fold_cached(node, [array])[0].tolist() == array.tolist()
