"""Fast paths for NVIDIA GPUs. All but the capture of graphs can run on a CPU, for tests."""
