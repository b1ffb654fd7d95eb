"""`find_first_nan`, which runs a model under the search for NaN."""

import json

import torch
from torch_simple_trace import _modules, _native, _switches
from torch_simple_trace._checks.trial import trial
from torch_simple_trace._origins import NanOrigin, origin_in
from torch_simple_trace._torch_internals import probing


def find_first_nan(
    model: torch.nn.Module, /, *inputs: object, **keywords: object
) -> NanOrigin | None:
    """Returns the origin of a NaN or Inf that reaches the output or does other harm, or None."""
    search = _switches.Guard([("nan", b"raise"), ("this_thread", b"1")], is_exclusive=True)
    with trial(model) as plain_model, search:
        try:
            for _, tensor in _modules.tensors_in(plain_model(*inputs, **keywords)):
                # The search counts this op as reading the values, because tolist() calls it.
                probing.local_part(tensor).resolve_neg()
        except Exception:
            if (finding := _native.take_first_finding(search.number)) is None:
                raise
        else:
            finding = _native.take_first_finding(search.number)
    if finding is None:
        return None
    found = json.loads(finding[0])
    report = finding[1].decode(errors="backslashreplace")
    harm_at = found["harm_at"]
    if _native.op_has(harm_at["op"], _native.Fact.ENDS_CONVERSION) and harm_at["module"] is None:
        report = report.rpartition("\n  harm ")[0] + "\n  harm     it reaches the model's output"
    return origin_in(found, report)
