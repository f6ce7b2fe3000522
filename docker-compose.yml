# pgmilvus in front of a Milvus server. See docs/deployment.md.
#
#     PGMILVUS_PASSWORD=... docker compose up --wait
#
# MILVUS_TAG chooses another release of Milvus, such as v2.6.26.

services:
  pgmilvus:
    build: .
    restart: unless-stopped
    ports:
      - "5433:5433"
    environment:
      PGMILVUS_PASSWORD: ${PGMILVUS_PASSWORD:?choose a password for the user pgmilvus}
      PGMILVUS_MILVUS_URI: http://milvus:19530
      PGMILVUS_MILVUS_LOAD_ON_USE: "true"
    volumes:
      # The certificate, and the journals of commits under way.
      - pgmilvus:/var/lib/pgmilvus
      - /tmp # on disk: the companion and large results spill here
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    depends_on:
      milvus:
        condition: service_healthy

  milvus:
    image: milvusdb/milvus:${MILVUS_TAG:-v3.0.5}
    restart: unless-stopped
    command: [milvus, run, standalone]
    user: root # the image's own user may not write to a new volume (milvus-io/milvus#51221)
    environment:
      ETCD_ENDPOINTS: etcd:2379
      MINIO_ADDRESS: minio:9000
      MINIO_REGION: us-east-1
    volumes:
      - milvus:/var/lib/milvus
    networks: [default, storage]
    security_opt: ["seccomp:unconfined"]
    stop_grace_period: 60s
    healthcheck:
      test: [CMD, curl, --fail, "http://localhost:9091/healthz"]
      interval: 10s
      start_period: 3m
    depends_on:
      etcd:
        condition: service_healthy
      minio:
        condition: service_healthy

  etcd:
    image: quay.io/coreos/etcd:v3.5.25
    restart: unless-stopped
    command:
      - etcd
      - --data-dir=/etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-mode=revision
      - --auto-compaction-retention=1000
      - --quota-backend-bytes=4294967296
    volumes:
      - etcd:/etcd
    networks: [storage]
    healthcheck:
      test: [CMD, etcdctl, endpoint, health]
      interval: 5s
      start_period: 30s

  minio:
    # MinIO has withdrawn its own images. This copy is the one in Milvus's compose file.
    image: milvusdb/minio:RELEASE.2024-12-18T13-15-44Z
    restart: unless-stopped
    command: [minio, server, /data]
    volumes:
      - minio:/data
    networks: [storage]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 5s
      start_period: 30s

networks:
  storage: # Milvus alone can reach etcd and MinIO
    internal: true

volumes:
  pgmilvus:
  milvus:
  etcd:
  minio:
