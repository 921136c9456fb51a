# A whole cluster on one host: a node, workers, PostgreSQL and Redis. See docs/cluster.md.
x-urls: &urls
  LEDGER_URL: postgresql://parenchyma:${POSTGRES_PASSWORD:?Set it in .env, as docs/cluster.md shows}@postgresql/parenchyma
  BROKER_URL: redis://:${REDIS_PASSWORD:?Set it in .env, as docs/cluster.md shows}@redis/0

x-parenchyma: &parenchyma
  build:
    context: ../..
    dockerfile: deploy/docker/Dockerfile
    args: {EXTRAS: "[cluster]"}
  volumes:
    - ./parenchyma.yaml:/etc/parenchyma/parenchyma.yaml:ro
    - parenchyma:/var/lib/parenchyma
  tmpfs: [/tmp]
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits: {core: 0}  # a core dump would hold patients' images
  init: true
  stop_grace_period: 2m
  restart: unless-stopped

x-worker: &worker
  <<: *parenchyma
  environment: *urls
  healthcheck: {disable: true}  # it has no port
  depends_on:
    node: {condition: service_healthy}

services:
  node:
    <<: *parenchyma
    environment:
      <<: *urls
      PARENCHYMA_TOKEN: ${PARENCHYMA_TOKEN:?Set it in .env, as docs/cluster.md shows}
    ports:
      - ${NODE_ADDRESS:-127.0.0.1}:11112:11112
      - 127.0.0.1:8080:8080
    depends_on:
      postgresql: {condition: service_healthy}

  ct:
    <<: *worker
    command: [worker, --takes, ct]
    deploy: {replicas: 2}

  radiographs:
    <<: *worker
    command: [worker, --takes, radiographs]

  postgresql:
    image: postgres:17
    command: [postgres, -c, log_error_verbosity=terse]  # an error's details quote rows
    environment:
      POSTGRES_USER: parenchyma
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes:
      - postgresql:/var/lib/postgresql/data
    healthcheck:  # over TCP, since the server that sets up a new volume listens on its socket alone
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, parenchyma]
      interval: 5s
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  redis:
    image: redis:7.2
    # Redis stores nothing that needs saving. The password goes by standard input, where `ps` does not show it.
    command: [sh, -c, 'echo "requirepass $$REDIS_PASSWORD" | redis-server - --save ""']
    environment:
      REDIS_PASSWORD: ${REDIS_PASSWORD}
    user: redis
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

volumes:
  parenchyma:
  postgresql:
