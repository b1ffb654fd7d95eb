"""Every use of a private Python API of torch, other than those of `_patches`.

Each use has a test that fails if torch changes that API. At run time, such a change disables only
the affected feature, and prints one message.
"""

RUN_BACKWARD = "_engine_run_backward"  # the function whose frame begins a backward pass
