#!/usr/bin/env bash
# What can be checked of the images without a Docker engine: lint, the install steps, and the entry point.
set -euo pipefail
cd "$(dirname "$0")/.."
hadolint docker/*.Dockerfile

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/source" "$work/inputs"
for kind in cpu gpu; do
  # Only what the Dockerfile copies, so that a missing COPY shows.
  rm -rf "${work:?}"/source/*
  sed -n 's/^COPY \([^-].*\) [^ ]*$/\1/p' "docker/$kind.Dockerfile" | xargs cp -r --parents -t "$work/source"
  # CUDA's libraries are gigabytes, and of no use without a GPU.
  (cd "$work/source" && GPU_LIBRARIES="" sh docker/install.sh "$work/$kind" "$kind")

  run=(env -i "HOME=$work" "NUMBA_CACHE_DIR=$work/numba" "$work/$kind/bin/python")
  "${run[@]}" -c 'import sys, PIL.Image, skimage.data
PIL.Image.fromarray(skimage.data.immunohistochemistry()).save(sys.argv[1], "PNG")' "$work/inputs/image"
  printf er >"$work/inputs/marker"
  printf 0.5 >"$work/inputs/mpp"
  "${run[@]}" "$work/$kind/entrypoint.py" --inputs "$work/inputs" --outputs "$work/outputs-$kind"
  test -s "$work/outputs-$kind/nuclei/99"
  test -s "$work/outputs-$kind/report"
done
