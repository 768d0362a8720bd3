from tests.stand_in_teacher import stand_in  # noqa: F401
from tests.taught import taught  # noqa: F401
