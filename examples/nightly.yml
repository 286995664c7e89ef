# A nightly in four shards, with one report against the run before, and a history.
# Copy it to .github/workflows/.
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
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # Install your own build of torch before this step, or it brings the latest release.
      - run: pip install "${PLUGIN:?set the variable INDUCTOR_ACCURACY_SOURCE}"
      - run: >-
          pytest --suite huggingface,timm --scale small -n auto
          --shard ${{ matrix.shard }}/4 --confirm 2 --diagnose --results-dir=results
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: shard-${{ matrix.shard }}
          path: results

  report:
    needs: check
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install --no-deps "$PLUGIN" charset-normalizer filelock msgspec # Reports need no torch.
      - uses: actions/download-artifact@v7
        with:
          pattern: shard-*
          path: shards
      # Restores the earlier runs, and saves them with this one if no cell was lost.
      - uses: actions/cache@v5
        with:
          path: nights
          key: accuracy-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: accuracy-
      - run: |
          shopt -s nullglob
          earlier=(nights/*) tonight="nights/$(date -u +%F-%H%M%S)" options=()
          if [ ${#earlier[@]} -gt 0 ]; then options=(--baseline "${earlier[-1]}"); fi
          if [ ${#earlier[@]} -ge 100 ]; then rm -r "${earlier[0]}"; fi
          mkdir -p "$tonight" && cp --parents shards/*/{results.jsonl,plan.json} "$tonight"
          inductor-accuracy history nights --output report
          inductor-accuracy report shards --output report "${options[@]}"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: report
          # The report links to the logs and the generated code of the shards.
          path: |
            report
            shards
