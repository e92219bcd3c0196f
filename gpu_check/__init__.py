"""The tests that need a real NVIDIA GPU: `make gpu-check`."""
