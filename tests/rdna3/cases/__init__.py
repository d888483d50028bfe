"""Instructions, their inputs, and the results that AMD's RDNA3 pseudocode gives for them.

A row is (assembly, registers before, registers that change). An int is a register's bits, a float is an f32,
and a list holds a value for each lane. No expected value here came from the interpreter.
"""

from tests.rdna3.cases.compare import COMPARE, SCALAR_FLOAT_COMPARE
from tests.rdna3.cases.cross_lane import CROSS_LANE
from tests.rdna3.cases.memory import MEMORY
from tests.rdna3.cases.scalar import SCALAR, SCALAR_FLOAT
from tests.rdna3.cases.vector import FLOAT, HALVES, INTEGER

COMMON = INTEGER + FLOAT + HALVES + COMPARE + SCALAR + CROSS_LANE + MEMORY
CASES = {"gfx1100": COMMON, "gfx1151": COMMON + SCALAR_FLOAT + SCALAR_FLOAT_COMPARE}
