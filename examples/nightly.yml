# A nightly in four shards, with one report against the run before. Copy it to .github/workflows/.
name: Inductor accuracy

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

env:
  # What pip installs the plugin from, such as git+https://HOST/PATH.git@TAG or a wheel's address.
  # Set it as a variable of your repository.
  PLUGIN: ${{ vars.INDUCTOR_ACCURACY_SOURCE }}

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Install your own build of torch before this step, or it brings the latest release.
      - run: pip install "${PLUGIN:?set the variable INDUCTOR_ACCURACY_SOURCE}"
      - run: >-
          pytest --suite huggingface,timm --scale small -n auto
          --shard ${{ matrix.shard }}/4 --confirm 2 --diagnose --results-dir=results
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.shard }}
          path: results

  report:
    needs: check
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --no-deps "$PLUGIN" charset-normalizer filelock msgspec # Reports need no torch.
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: shards
      # Restores the newest earlier run, and saves this one if no cell was lost.
      - uses: actions/cache@v4
        with:
          path: baseline
          key: accuracy-${{ github.run_id }}
          restore-keys: accuracy-
      - run: |
          options=()
          if [ -d baseline ]; then options=(--baseline baseline); fi
          inductor-accuracy report shards --output report "${options[@]}"
          rm -rf baseline && cp -r shards baseline
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: report
