name: pages

on:
  push:
    branches: [main]
  workflow_dispatch:

concurrency:
  group: pages

jobs:
  publish:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    permissions:
      contents: write # for the branch of notebooks
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make book
      - uses: actions/upload-pages-artifact@v5
        with:
          path: _build/html
      - id: deploy
        uses: actions/deploy-pages@v5
      - name: Publish the notebooks that the Colab buttons open
        env:
          GIT_INDEX_FILE: ${{ runner.temp }}/notebooks.index
        run: |
          python tools/publish.py "$RUNNER_TEMP/notebooks"
          git --work-tree="$RUNNER_TEMP/notebooks" add --all
          git config user.name "github-actions[bot]"
          git config user.email "github-actions[bot]@users.noreply.github.com"
          commit=$(git commit-tree "$(git write-tree)" -m "Notebooks of $GITHUB_SHA")
          git push --force origin "$commit:refs/heads/notebooks"
