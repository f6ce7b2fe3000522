# Debian 12, which has Python 3.11 and PostgreSQL 15.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS build
RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3-venv \
 && python3 -m venv /opt/pgmilvus
ENV PATH=/opt/pgmilvus/bin:$PATH
WORKDIR /src
COPY requirements.txt ./
RUN pip install --no-cache-dir --no-deps --requirement requirements.txt
COPY . .
RUN pip install --no-cache-dir --no-deps . && pip check

FROM ${BASE}
# Only PostgreSQL's programs are wanted: not a cluster, nor the key that its packages make.
RUN mkdir -p /etc/postgresql-common/createcluster.d \
 && echo 'create_main_cluster = false' > /etc/postgresql-common/createcluster.d/none.conf \
 && apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl postgresql python3 tini \
 && rm -rf /var/lib/apt/lists/* /etc/ssl/private/* \
 && useradd --uid 10001 --user-group --home-dir /var/lib/pgmilvus pgmilvus \
 && install -d -o pgmilvus -g pgmilvus -m 700 /var/lib/pgmilvus
COPY --from=build /opt/pgmilvus /opt/pgmilvus

# Off loopback, the proxy refuses to start until it is given a password.
ENV PATH=/opt/pgmilvus/bin:$PATH \
    PGMILVUS_HOST=0.0.0.0 \
    PGMILVUS_MILVUS_URI=/var/lib/pgmilvus/milvus.db \
    PGMILVUS_TLS_FOLDER=/var/lib/pgmilvus/tls \
    PGMILVUS_OPS_PORT=9433 \
    XDG_STATE_HOME=/var/lib/pgmilvus/state
USER 10001:10001
WORKDIR /var/lib/pgmilvus
VOLUME /var/lib/pgmilvus
EXPOSE 5433
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD curl --fail --silent --show-error --noproxy '*' "http://127.0.0.1:$PGMILVUS_OPS_PORT/ready"
# tini passes signals on, and reaps what a crashed child leaves behind.
ENTRYPOINT ["tini", "--", "pgmilvus"]
CMD ["serve"]
