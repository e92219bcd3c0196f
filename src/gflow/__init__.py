"""A job queue for the GPU server that a lab shares.

The public Python surface is `__all__`. Every submodule is internal.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
