"""How the modelled fleet is scaled down to fit two cores, and what one of its replicas is like."""

from warmroute_loadtest.simulation.hardware import Hardware

SHRINK = 32
"""A token on the wire stands for so many of the model's."""
WARP = 10
"""How much faster than real time its clock runs. The peers are tuned for this."""
BLOCK_SIZE = 16
"""On the wire. It stands for the 512 tokens of a block in the public traces."""
LENGTH_FIELD = "seed"
"""Has an answer's length on the wire. Routers pass it on, and would learn from `max_tokens`."""
MAX_MODEL_LEN = 8192

STOCK_VLLM = Hardware(
    step_s=6e-3,
    token_s=32e-6,
    depth_s=1.3e-9,
    context_s=47e-9,
    host_token_s=5.2e-6,
    disk_token_s=18.7e-6,
    pool_tokens=430_080,
    step_tokens=8192,
    scheduling_policy="fcfs",
)
"""An 8B model on an H100."""
POOL_BLOCKS = STOCK_VLLM.pool_tokens // (SHRINK * BLOCK_SIZE)
