"""Puts Inductor's graphs and fused kernels, which bypass the dispatcher, in the trace."""
