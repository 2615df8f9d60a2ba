# Every key. The tests put their own replica and adapter in the place of these.
version: 1
replicas: [http://gpu-a:8100]
models: [planned]
allow_unsalted_engines: true
load_routed_paths: [/v1/messages/count_tokens]
adapters:
  support:
    path: /adapters/support
    model: tiny
    copies: 1
    revision: 3
  short: /adapters/support
tenants:
  search:
    keys:
      - sha256:2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b  # of "secret"
    models: [tiny, support, planned]
    max_concurrent_requests: 64
    tokens_per_minute: 100
    weight: 2
limits:
  held_mib: 512
  held_s: 300
  first_token_s: 900
  next_token_s: 200
  unstreamed_answer_s: 1800
  slow_reader_s: 60
