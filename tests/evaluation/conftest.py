from tests.stand_in_teacher import stand_in  # noqa: F401
from tests.taught import sighted, taught  # noqa: F401
