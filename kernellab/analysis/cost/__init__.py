"""The cost model: FLOPs and bytes of one operator, and the least that a whole function needs of each."""

from .function import function_cost
from .operators import OperatorCost, operator_cost

__all__ = ["OperatorCost", "function_cost", "operator_cost"]
