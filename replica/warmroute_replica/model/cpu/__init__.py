"""Fast paths for CPUs: C kernels, compiled for this processor on first use."""
