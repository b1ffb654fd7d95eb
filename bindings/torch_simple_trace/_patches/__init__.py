"""Every replacement of a function of Python, torch or Triton. docs/architecture.md lists them.

They are applied when tracing is first enabled, and stay, since the program or another library may
have wrapped them in turn.
"""
