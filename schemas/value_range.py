"""The --value_range of the jobs whose records are of 8 bits."""

import math
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from recordmill.schemas.config import split_list


def _ascending(bounds: tuple[float, float] | None) -> tuple[float, float] | None:
    if bounds and not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise ValueError("expected LOW,HIGH with LOW below HIGH")
    return bounds


ValueRange = Annotated[
    tuple[float, float] | None, BeforeValidator(split_list), AfterValidator(_ascending)
]
