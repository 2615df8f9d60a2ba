"""A paged-KV inference engine with a prefix cache, behind vLLM's HTTP interface."""
