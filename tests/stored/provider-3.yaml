name: east
base_url: https://east.example.com/v1
api_key_env: EAST_KEY
model: large
memory: state/llm
requests_per_minute: 500
tokens_per_minute: 2e6
priority: low
prices: {input: 3, output: 15, cached: 0.3}
replicas:
  - name: west
    base_url: https://west.example.com/v1
    api_key_env: WEST_KEY
    model: large
    headers:
      X-Api-Version: 2024-10-21
fallbacks:
  - small
  - model: anthropic:claude-sonnet-5-5
    start_timeout: 20
  - provider-2.yaml
