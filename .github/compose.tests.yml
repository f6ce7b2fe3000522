# Adds the test suite to docker-compose.yml's network, where it can reach Milvus.

services:
  tests:
    image: python:3.11-bookworm
    init: true
    profiles: [tests]
    environment:
      # CI stays unset, or the tests of the embedded engine would fail for being skipped.
      PGMILVUS_TEST_URI: http://milvus:19530
      PYTEST_ADDOPTS: -rs
    volumes:
      - .:/checkout:ro
    # One process, since two would create the same collections in the one Milvus.
    command:
      - sh
      - -ec
      - |
        git config --global safe.directory '*'
        git clone --quiet /checkout /src
        make -C /src test TEST_PROCESSES=0
    depends_on:
      milvus:
        condition: service_healthy
