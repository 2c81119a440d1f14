#!/bin/sh
# Installs histolink from the current folder into a new environment: install.sh FOLDER cpu|gpu
set -eu
python3 -m venv "$1"
"$1/bin/pip" install --quiet --no-cache-dir ".[cluster]"
if [ "$2" = gpu ]; then
  # The two packages hold the same module, so one must go first.
  "$1/bin/pip" uninstall --quiet --yes onnxruntime
  "$1/bin/pip" install --quiet --no-cache-dir "onnxruntime-gpu${GPU_LIBRARIES-[cuda,cudnn]}"
fi
cp apps/entrypoint.py "$1/entrypoint.py"
