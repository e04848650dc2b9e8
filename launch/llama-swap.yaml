# An entry for llama-swap's configuration; see docs/running.md.
healthCheckTimeout: 300

models:
  qwen3.8-27b:
    # OpenAI requests must name the server's model, so its id is the entry's name.
    cmd: |
      capyflash serve unsloth/Qwen3.8-27B-NVFP4 --profile auto
        --model-id qwen3.8-27b --port ${PORT}
    proxy: http://127.0.0.1:${PORT}
    checkEndpoint: /health
