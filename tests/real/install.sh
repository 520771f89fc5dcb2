#!/usr/bin/env bash
# Install llama.cpp and SmolLM2-135M-Instruct (1.1 GB in all) into a folder. Needs micromamba.
# A second run does only what is missing.
#
#     tests/real/install.sh FOLDER
#     LLMRETRY_LLAMA=FOLDER python -m pytest tests/real
set -euo pipefail

folder=${1:?usage: install.sh FOLDER}
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$folder"
folder=$(cd "$folder" && pwd)

if ! "$folder/env/bin/llama-server" --version >/dev/null 2>&1; then
    micromamba create --quiet --yes --prefix "$folder/env" \
        --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'
fi

if [[ ! -f $folder/smol.gguf ]]; then
    scratch=$(mktemp -d "$folder/scratch.XXXXXX")
    trap 'rm -rf "$scratch"' EXIT
    python3 -m venv "$scratch/venv"
    "$scratch/venv/bin/pip" install --quiet huggingface_hub==2.9.0 gguf==0.19.0
    "$scratch/venv/bin/hf" download HuggingFaceTB/SmolLM2-135M-Instruct \
        config.json model.safetensors tokenizer.json --local-dir "$scratch/model"
    "$scratch/venv/bin/python" "$here/to_gguf.py" "$scratch/model" "$scratch/smol.gguf"
    mv "$scratch/smol.gguf" "$folder"  # last, so that a broken run leaves no half of a model
fi

echo "llama.cpp and the model are in $folder"
