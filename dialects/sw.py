"""The `sw` dialect: attention, products and their glue, on tensors."""

from xdsl.ir import Dialect, Operation

# Importing `canonicalization` gives the ops their patterns.
from shapewise.dialects import attention, canonicalization, fusion, glue, pointwise, products, scan  # noqa: F401
from shapewise.dialects.panels import PanelsAttr
from shapewise.dialects.plan import PlanAttr

_OPS = {
    member.name: member
    for module in (attention, products, pointwise, glue, fusion, scan)
    for member in vars(module).values()
    if isinstance(member, type) and issubclass(member, Operation) and "name" in vars(member)
}
SW = Dialect("sw", list(_OPS.values()), [PlanAttr, PanelsAttr])
