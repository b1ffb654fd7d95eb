"""Patches torch's Python code to work with the tracer. Importing this applies the patches."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch_simple_trace import _children, _native
from torch_simple_trace._blocks import own_ops
from torch_simple_trace._torch_internals.adapters import adapts


@adapts("torch._ops", otherwise="torch.cond and flex_attention may fail while tracing")
def _let_higher_order_ops_pass(ops: Any) -> None:
    """Makes higher-order ops skip our key: they dispatch in Python, where it has no fallback."""
    key = torch._C._dispatch_key_parse(_native.dispatch_key_name())
    ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for op in ops._higher_order_ops.values():
        op.fallthrough(key)


@adapts("torch._dynamo.eval_frame", otherwise="switching the tracer may recompile graphs")
def _hide_key_from_guards(eval_frame: Any) -> None:
    """Turns our dispatch key off while Dynamo is active, because its guards compare the keys."""
    set_eval_frame = eval_frame._maybe_set_eval_frame

    def set_eval_frame_and_key(callback: object) -> object:
        _native.suppress_key(callback is not None)
        return set_eval_frame(callback)

    eval_frame._maybe_set_eval_frame = set_eval_frame_and_key

    # Some versions of torch save the thread's dispatch keys just before that call, and restore them
    # after it. Our key must already be off when they are saved, so we also patch the last function
    # of this module that runs before then.
    skips_guards = eval_frame._is_skip_guard_eval_unsafe_stance

    def skips_guards_with_key_suppressed() -> object:
        _native.suppress_key(True)
        return skips_guards()

    eval_frame._is_skip_guard_eval_unsafe_stance = skips_guards_with_key_suppressed


@adapts("torch._dynamo.callback", otherwise="ops run by the compiler may appear in the trace")
def _mute_compilation(callback: Any) -> None:
    """Hides the ops that the compiler runs.

    The public compile callbacks are not used, because `torch.compiler.reset()` erases them.
    """
    handler = callback.CompilationCallbackHandler
    install_callbacks = handler.install_callbacks

    @contextlib.contextmanager
    def install_callbacks_and_mute(*args: object, **kwargs: object) -> Iterator[None]:
        with own_ops():
            was_suppressed = _native.suppress_key(True)
            try:
                with install_callbacks(*args, **kwargs):
                    yield
            finally:
                _native.suppress_key(was_suppressed)

    handler.install_callbacks = install_callbacks_and_mute


@adapts("torch.distributed.distributed_c10d", otherwise="ranks are known only from the environment")
def _follow_process_group(c10d: Any) -> None:
    """Takes the rank from the process group, as mp.spawn and Lightning set no variable for it."""
    update_default_pg = c10d._update_default_pg

    def note_rank(group: Any) -> None:
        if isinstance(group, c10d.ProcessGroup) and group.size() > 1:
            _native.join_job(group.rank(), group.size())
            _children.pass_on_owners()

    def update_default_pg_and_rank(pg: object) -> None:
        update_default_pg(pg)
        note_rank(pg)

    note_rank(c10d._world.default_pg)
    c10d._update_default_pg = update_default_pg_and_rank
    _native.set_group_tables(c10d._world.pg_names, c10d._world.pg_group_ranks)


@adapts("torch.optim.optimizer", otherwise="steps= may miss the first step after an evaluation")
def _notice_optimizers(module: Any) -> None:
    """Each optimizer calls this method when it is created, and it marks the class's step()."""
    patch_step = module.Optimizer._patch_step_function

    def patch_step_and_tell(optimizer: object) -> None:
        _native.note_optimizer(optimizer)
        patch_step(optimizer)

    module.Optimizer._patch_step_function = patch_step_and_tell
    kinds = [module.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if getattr(kind.step, "hooked", False):
            _native.note_optimizer(None)


class _CustomOpShortcuts:
    """Some torch versions call Python custom ops by a shortcut that RecordFunction cannot see.

    The tracer's RecordFunction callback must see those calls, so the shortcut is disabled while
    tracing is on.
    """

    def __init__(self) -> None:
        self.overloads: weakref.WeakSet[Any] = weakref.WeakSet()
        self.closed = False
        self.set_open: Callable[[Any, bool], None] = lambda overload, is_open: None

    def close(self, closed: bool) -> None:
        if closed != self.closed:
            self.closed = closed
            for overload in list(self.overloads):
                self.set_open(overload, not closed)


_shortcuts = _CustomOpShortcuts()


@adapts("torch._library.custom_ops", otherwise="custom ops may be missed in compiled code")
def _watch_custom_op_shortcuts(custom_ops: Any) -> None:
    overload_type: Any = torch._ops.OpOverload
    if not hasattr(overload_type, "_enable_pyobj_dispatch"):
        return
    _shortcuts.set_open = overload_type._enable_pyobj_dispatch

    def enable_unless_tracing(overload: object, enabled: bool = True) -> None:
        (_shortcuts.overloads.add if enabled else _shortcuts.overloads.discard)(overload)
        _shortcuts.set_open(overload, enabled and not _shortcuts.closed)

    for definition in list(custom_ops.OPDEFS.values()):
        if definition._opoverload._is_pyobj_dispatcher_enabled():
            enable_unless_tracing(definition._opoverload)
    overload_type._enable_pyobj_dispatch = enable_unless_tracing


def follow_switch(tracing: bool) -> None:
    _shortcuts.close(tracing)
