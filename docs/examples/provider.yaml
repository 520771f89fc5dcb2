# The examples read this file, or the one that PROVIDER_FILE names.
name: local
base_url: http://127.0.0.1:8080/v1  # llama.cpp's default
model: smol
# api_key_env: GATEWAY_KEY
