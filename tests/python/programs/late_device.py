"""Importing this loads the test backend, and names its device "late"."""

import ctypes
import os
import types

import torch

backend = ctypes.CDLL(os.environ["LATE_DEVICE_LIBRARY"])
torch.utils.rename_privateuse1_backend("late")
module = types.ModuleType("late")
module.is_available = lambda: True
module.device_count = lambda: 1
module.current_device = lambda: 0
module.manual_seed_all = lambda seed: None
module._is_in_bad_fork = lambda: False
torch._register_device_module("late", module)
