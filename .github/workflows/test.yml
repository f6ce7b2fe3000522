name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  embedded:
    name: Against the embedded engine
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    container:
      image: python:3.11-bookworm # Debian 12, for the same PostgreSQL as in the image
      options: --init
    steps:
      - uses: actions/checkout@v6
      - run: git config --global safe.directory '*'
      - run: .ci/run

  server:
    name: Against Milvus ${{ matrix.milvus }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        milvus: [v2.5.27, v2.6.26, v3.0.5]
    env:
      MILVUS_TAG: ${{ matrix.milvus }}
      COMPOSE_FILE: docker-compose.yml:.github/compose.tests.yml
    steps:
      - uses: actions/checkout@v6
      - name: Make up a password
        run: |
          password=$(openssl rand -hex 16)
          echo "::add-mask::$password"
          echo "PGMILVUS_PASSWORD=$password" >> "$GITHUB_ENV"
      - run: docker compose up --build --wait
      - name: Search through the published port
        run: PGPASSWORD=$PGMILVUS_PASSWORD scripts/smoke-test -h localhost -p 5433 -U pgmilvus
      - run: docker compose run --rm pgmilvus check --deep
      - name: Run the tests, which need all that the embedded engine has
        if: startsWith(matrix.milvus, 'v3.')
        run: docker compose run --rm tests
      - if: failure()
        run: docker compose logs --tail 300
