"""Reading the GPUs through NVML."""
