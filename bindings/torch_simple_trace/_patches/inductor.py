"""Patches Inductor so that its compiled graphs are traced. Importing this applies the patch."""

import sys
from collections.abc import Sequence
from typing import Any

from torch_simple_trace._compiled import graphs
from torch_simple_trace._torch_internals.adapters import adapts, report_difference

_OTHERWISE = "compiled graphs and fused kernels are not traced"


@adapts("torch._inductor.output_code", otherwise=_OTHERWISE)
def _trace_compiled_graphs(output_code: Any) -> None:
    call = output_code.CompiledFxGraph.__call__

    def call_traced(compiled: Any, inputs: Sequence[object]) -> object:
        try:
            graph = graphs.traced(compiled, _describe)
        except Exception as error:  # a failure of the tracer must not stop the program
            report_difference(error, _OTHERWISE, lasts=False)
            graph = None
        if graph is None:
            return call(compiled, inputs)
        return graph.run(inputs, call, (compiled, inputs), None)

    output_code.CompiledFxGraph.__call__ = call_traced


def _describe(compiled: Any) -> graphs.Generated:
    """Uses only information that is also available for a graph loaded from Inductor's cache."""
    loaded = sys.modules["torch._inductor.codecache"].PyCodeCache.modules
    namespaces = [vars(module) for module in loaded if module.key == compiled.cache_key]
    own = getattr(compiled.current_callable, "__globals__", {})
    if own.get("key") == compiled.cache_key:
        namespaces.append(own)
    return graphs.Generated(
        file=namespaces[0]["__file__"] if namespaces else f"{compiled.cache_key}.py",
        source=compiled.source_code,
        fx_graph=compiled.inductor_post_grad_graph_str,
        is_backward=bool(compiled.fx_kwargs.get("is_backward")),
        namespaces=namespaces,
    )
