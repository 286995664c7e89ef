# For a fork of pytorch: each pull request runs the cells that its change can break.
# Copy it to .github/workflows/. Run it once by hand on the main branch, to record a baseline.
# Commit the known failures too, and name their folder with --expected-dir.
name: Inductor accuracy of a change

on:
  pull_request:
    paths: ["torch/**", "aten/**", "c10/**", "third_party/**", "!**.md", "!**.pyi"]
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
    # Choose a runner that can build torch.
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          path: pytorch
          submodules: recursive
          # A pull request is checked out as a merge, whose first parent is its base.
          fetch-depth: 2
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # Put your own build here, with a torchvision that fits it, which timm needs.
      - run: pip install --verbose ./pytorch
      - run: pip install "${PLUGIN:?set the variable INDUCTOR_ACCURACY_SOURCE}"

      - if: github.event_name != 'pull_request'
        run: >-
          pytest --suite huggingface,timm,operators --scale small --wrapper default -n auto
          --footprints --results-dir=baseline
      # A baseline with failures is still of use: those cells are kept for every change.
      - if: github.event_name != 'pull_request' && !cancelled() && hashFiles('baseline/plan.json')
        uses: actions/cache/save@v5
        with:
          path: baseline
          key: footprints-${{ github.run_id }}-${{ github.run_attempt }}

      - if: github.event_name == 'pull_request'
        uses: actions/cache/restore@v5
        with:
          path: baseline
          key: footprints-newest
          restore-keys: footprints-
          fail-on-cache-miss: true
      - if: github.event_name == 'pull_request'
        run: git -C pytorch diff HEAD^1 HEAD > change.diff
      - if: github.event_name == 'pull_request'
        run: >-
          pytest --suite huggingface,timm,operators --scale small --wrapper default -n auto
          --baseline=baseline --changed=change.diff --budget 30m --results-dir=results
      - if: github.event_name == 'pull_request' && !cancelled()
        uses: actions/upload-artifact@v6
        with:
          name: results
          path: results
