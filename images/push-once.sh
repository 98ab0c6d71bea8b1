#!/usr/bin/env bash
# Builds and pushes an image, unless its tag exists: a node never pulls a tag that it has again.
# Usage: push-once.sh DOCKER OPTIONS-OF-BUILDX...
set -euo pipefail
docker=$1
shift

fail() {
  echo "$1" >&2
  exit 1
}

tag=$(printf '%s\n' "$@" | sed -n 's/^--tag=//p')
# The digest covers the build context, and the arguments apart from the choice of mirrors.
digest=$(
  {
    printf '%s\n' "$@" | grep -v -e PIP_INDEX_URL= -e BASE_REPOSITORY=
    { ls images/*.Dockerfile && sed -n 's/^!//p' .dockerignore; } |
      xargs -I{} find {} -name __pycache__ -prune -o -type f -print | LC_ALL=C sort |
      xargs -d '\n' sha256sum
  } | sha256sum | cut -d ' ' -f 1
)

if pushed=$("$docker" buildx imagetools inspect "$tag" --format '{{json .Image}}' 2>&1); then
  [[ $pushed == *"$digest"* ]] || fail "$tag exists, and holds other code or build arguments.
Raise VERSION in runtime/ascend_runtime/pins.py and run make generate, or use another REGISTRY."
  echo "$tag is already pushed." >&2
elif grep -qiE ': not found|(manifest|name) unknown' <<<"$pushed"; then
  "$docker" buildx build "--label=dev.ascend-inference.source=$digest" "$@"
else
  fail "Could not ask the registry whether $tag exists: $pushed"
fi
