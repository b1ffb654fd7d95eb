"""Patches the graphs of accelerators, so that replays are traced. Importing this applies it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch_simple_trace import _native
from torch_simple_trace._blocks import own_ops
from torch_simple_trace._torch_internals.adapters import adapts, replace

_OTHERWISE = "the replays of graphs are not traced"


@functools.cache
def _replay_op(device_type: str, kernel: str) -> _native.OutsideOp:
    return _native.OutsideOp(f"{device_type}::graph_replay", kernel, _native.REPLAY, [], {}, None)


def _trace_replays(graph_type: Any, device_type: Callable[[], str]) -> None:
    replay = graph_type.replay
    quietly = own_ops()(replay)  # it runs ops of its own to advance the random generator

    def replay_traced(graph: object) -> object:
        if not _native.enabled():
            return replay(graph)
        return _replay_op(device_type(), graph_type.__name__).run([], quietly, (graph,), None)

    replace(graph_type, "replay", replay_traced)


def _count_captures(graph_type: Any) -> None:
    """Outside CUDA, a stream may be unable to say that it is capturing."""
    begin, end = graph_type.capture_begin, graph_type.capture_end
    # A capture also ends with its graph.
    endings: dict[int, Callable[[], object]] = {}

    def begin_counted(graph: object, /, *args: object, **kwargs: object) -> None:
        begin(graph, *args, **kwargs)
        _native.count_captures(1)
        endings[id(graph)] = weakref.finalize(graph, _native.count_captures, -1)

    def end_counted(graph: object) -> None:
        try:
            end(graph)
        finally:
            if ending := endings.pop(id(graph), None):
                ending()

    replace(graph_type, "capture_begin", begin_counted)
    replace(graph_type, "capture_end", end_counted)


@adapts("torch.cuda.graphs", otherwise=_OTHERWISE)
def _trace_cuda_graphs(graphs: Any) -> None:
    _trace_replays(graphs.CUDAGraph, lambda: "cuda")


@adapts("torch.xpu.graphs", otherwise=_OTHERWISE)
def _trace_xpu_graphs(graphs: Any) -> None:
    _trace_replays(graphs.XPUGraph, lambda: "xpu")
    _count_captures(graphs.XPUGraph)


@adapts("torch.accelerator.graphs", otherwise=_OTHERWISE)
def _trace_accelerator_graphs(graphs: Any) -> None:
    _trace_replays(graphs.Graph, lambda: str(torch.accelerator.current_accelerator()))
    _count_captures(graphs.Graph)
