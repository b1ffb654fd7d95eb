// Functions of the driver that libraries need in order to load, and that no test calls.

// NOLINTBEGIN(readability-identifier-naming)
#define UNSUPPORTED(name) \
  extern "C" int name() { \
    return 801;           \
  }

UNSUPPORTED(cuCtxGetLimit)
UNSUPPORTED(cuCtxSetLimit)
UNSUPPORTED(cuGetExportTable)
UNSUPPORTED(cuLaunchCooperativeKernel)
UNSUPPORTED(cuLinkAddData_v2)
UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkCreate_v2)
UNSUPPORTED(cuModuleLoadDataEx)
UNSUPPORTED(cuOccupancyMaxActiveBlocksPerMultiprocessor)
UNSUPPORTED(cuTensorMapEncodeTiled)
// NOLINTEND(readability-identifier-naming)
