#!/usr/bin/env bash
# Copies the page's two libraries, unchanged, from their npm packages. Run it after changing a version.
set -euo pipefail
cd "$(dirname "$0")/stagemesh_console/static/vendor"

take() {
  local archive
  archive=$(npm pack --silent "$1@$2")
  tar -xzOf "$archive" "package/$3" >"$1.js"
  tar -xzOf "$archive" package/LICENSE >"LICENSE-$1"
  rm "$archive"
}

take marked 18.4.4 lib/marked.esm.js
take dompurify 3.5.2 dist/purify.min.js
