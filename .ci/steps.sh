# shellcheck shell=bash
# Named, timed steps, and a summary of them when the script ends.

summary=""
summed=0
CCACHE_STATSLOG=$(mktemp)
export CCACHE_STATSLOG
# For pytest. Most tests wait for a process or a timer, and a file's tests share its nodes.
# shellcheck disable=SC2034
side_by_side=(--numprocesses=3 --dist=loadfile --no-loadscope-reorder)

step() {
  local name=$1 start=$SECONDS
  shift
  echo "== $name"
  "$@"
  summed=$((summed + SECONDS - start))
  summary+="$name $((SECONDS - start)) s, "
}

summarize() {
  local hits misses
  hits=$(grep -c '_cache_hit$' "$CCACHE_STATSLOG") || true
  misses=$(grep -c '^cache_miss$' "$CCACHE_STATSLOG") || true
  rm -f "$CCACHE_STATSLOG"
  echo "== ${summary}summed $summed s, wall $SECONDS s"
  echo "${GITHUB_ACTIONS:+::notice title=ccache::}ccache: $hits hits, $misses misses"
}
trap summarize EXIT
