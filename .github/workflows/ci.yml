# docs/building.md has the table of which job covers what.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  format:
    runs-on: ubuntu-24.04
    outputs:
      cuda: ${{ steps.pins.outputs.cuda }}
      rocm: ${{ steps.pins.outputs.rocm }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run --pip-args="-c $PWD/requirements.lock" tox -e format
      - id: pins
        name: One GPU architecture for a change, and all of them for a release
        run: |
          jq -r '.backends | to_entries[] | select(.value.each_change)
            | "\(.key)=\(.key)" + if env.GITHUB_REF_TYPE == "tag" then "" else "-\(.value.each_change)" end
          ' pins.json >>"$GITHUB_OUTPUT"

  test:
    needs: format
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ccache
            ~/.cache/huggingface
            ~/.cache/stagemesh-build
          key: test-${{ github.sha }}
          restore-keys: test-
      - name: .ci/run, as root for its network namespaces
        run: |
          trap 'sudo chown -R "$USER" ~/.cache' EXIT
          sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run

  backend:
    needs: format
    name: ${{ matrix.backend }} by ${{ matrix.builder }}
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { builder: bazel, runner: ubuntu-22.04, backend: cpu }
          - { builder: bazel, runner: ubuntu-22.04, backend: vulkan }
          - { builder: bazel, runner: ubuntu-22.04, backend: "${{ needs.format.outputs.cuda }}" }
          - { builder: nix, runner: ubuntu-24.04, backend: "${{ needs.format.outputs.rocm }}" }
          - { builder: pip, runner: macos-15, backend: metal }
    env:
      BACKEND: ${{ matrix.backend }}
      CCACHE_DIR: /var/tmp/stagemesh-ccache
      MACOSX_DEPLOYMENT_TARGET: "14.0"
    steps:
      - uses: actions/checkout@v4

      - if: matrix.builder == 'nix'
        uses: cachix/install-nix-action@v31
      - if: matrix.builder == 'nix'
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet # ROCm needs the room
          nix flake check --no-build
          nix run ".#mesh-$BACKEND" -- --version

      - if: matrix.builder != 'nix'
        uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: matrix.builder != 'nix'
        uses: actions/cache@v4
        with:
          path: ${{ env.CCACHE_DIR }}
          key: ccache-${{ matrix.backend }}-${{ github.sha }}
          restore-keys: ccache-${{ matrix.backend }}-
      - if: matrix.builder != 'nix'
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: tools
          create-args: ccache
      - if: matrix.builder != 'nix'
        name: Build the wheel once, and test it
        run: |
          PATH=$PATH:$(dirname "$MAMBA_EXE"):$MAMBA_ROOT_PREFIX/envs/tools/bin
          mkdir -p "$CCACHE_DIR" built
          ccache --zero-stats
          if [ ${{ matrix.builder }} = bazel ]; then
            bazel build --config=ccache "//:mesh-$BACKEND"
            cp "bazel-bin/mesh-$BACKEND"/*.whl built
          else
            STAGEMESH_BACKEND=$BACKEND STAGEMESH_PORTABLE=ON pip wheel --no-deps --wheel-dir built .
          fi
          echo "::notice title=ccache::ccache: $(ccache --show-stats | grep -m 1 Hits)"
          packaging/release built/*.whl "$BACKEND" dist
          packaging/smoke dist/*.whl
          if [ "$BACKEND" = vulkan ]; then .ci/long vulkan; fi
      - if: matrix.builder != 'nix' && github.ref_type == 'tag'
        uses: actions/upload-artifact@v4
        with:
          name: mesh-${{ matrix.backend }}
          path: dist/*.whl

  release:
    needs: [test, backend]
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_REPO: ${{ github.repository }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: |
          sha256sum -- *.whl >SHA256SUMS
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See CHANGELOG.md."
          gh release upload --clobber "$GITHUB_REF_NAME" ./*.whl SHA256SUMS

  summary:
    needs: [test, backend]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    permissions:
      actions: read
      checks: read
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - run: |
          gh api "repos/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID/jobs" --jq '[
            .jobs[] | select(.completed_at)
            | {name, check_run_url, from: (.started_at | fromdate), to: (.completed_at | fromdate)}
          ]' >jobs.json
          {
            jq -r '"Wall time \((map(.to) | max) - (map(.from) | min)) s, summed \(map(.to - .from) | add) s.\n"' jobs.json
            jq -r '.[] | [.name, .to - .from, .check_run_url] | @tsv' jobs.json |
              while IFS=$'\t' read -r name seconds url; do
                echo "- $name: $seconds s $(gh api "$url/annotations" --jq '.[] | select(.title == "ccache").message')"
              done
          } >>"$GITHUB_STEP_SUMMARY"
