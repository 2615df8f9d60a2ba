"""Traffic, from a file or a seeded workload, as one tree of prompts."""
