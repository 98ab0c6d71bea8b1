#!/bin/sh
# Prints a build's command. The file that PUSHED names is a registry with room for one image.
if [ "$2" = build ]; then
  echo "$@" | tee "${PUSHED:-/dev/null}"
elif [ -f "${PUSHED:-}" ]; then
  cat "$PUSHED"
else
  echo "ERROR: $4: not found" >&2
  exit 1
fi
