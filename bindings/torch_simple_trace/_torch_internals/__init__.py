"""Every use of a private Python API of torch.

Each has a test that fails when torch changes what it relies on. At run time such a change costs
only its feature, with one message.
"""
