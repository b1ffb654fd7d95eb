"""Reads DistributedDataParallel's error about unused parameters, which gives only their indices."""

import re
import traceback

_INDICES = re.compile(r"Parameter indices which did not receive grad for rank \d+:((?: \d+)+)")


def unused_parameters(error: BaseException, message: str) -> list[object]:
    if not (listed := _INDICES.search(message)):
        return []
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if parameters := getattr(frame.f_locals.get("self"), "_module_parameters", None):
            indices = set(map(int, listed[1].split()))
            reduced = (parameter for parameter in parameters if parameter.requires_grad)
            return [parameter for index, parameter in enumerate(reduced) if index in indices]
    return []
