"""`NanOrigin`, which `find_first_nan` returns and `NonFiniteError` carries."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True, repr=False)
class NanOrigin:
    """The op that made a NaN or Inf, or through which one came in."""

    op: str
    module: str | None
    file: str | None
    line: int | None
    kind: str
    cause: str | None
    call: dict[str, Any]  # as `st.load` gives it
    report: str

    def __repr__(self) -> str:
        return self.report


def origin_in(finding: dict[str, Any], report: str) -> NanOrigin:
    call = finding["origin"]
    place = call["op"], call["module"], call["file"], call["line"]
    return NanOrigin(*place, finding["kind"], finding["cause"], call, report)
