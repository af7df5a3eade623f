# Two servers on one PostgreSQL, at localhost:8001 and localhost:8002.
#
#   export DRIFTCAL_TOKEN=... POSTGRES_PASSWORD=...
#   docker compose -f deploy/compose.yaml up --build
#
# This file passes `docker-compose config`, but neither it nor the Dockerfile has been run.
# The tests run the same arrangement as processes.

name: driftcal

x-server: &server
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    DRIFTCAL_DATA: postgresql://driftcal@database/driftcal
    DRIFTCAL_TOKEN: ${DRIFTCAL_TOKEN:?set DRIFTCAL_TOKEN}
    PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
  depends_on:
    database:
      condition: service_healthy
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8000/healthz")
    interval: 5s
    start_period: 60s
  restart: unless-stopped
  stop_grace_period: 60s

services:
  database:
    image: postgres:15
    environment:
      POSTGRES_USER: driftcal
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    healthcheck:
      # Over TCP, since the image's set-up first runs a server that has only a socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, driftcal]
      interval: 2s
      retries: 30
    restart: unless-stopped
    volumes:
      - data:/var/lib/postgresql/data

  server-1:
    <<: *server
    ports: ["127.0.0.1:8001:8000"]

  server-2:
    <<: *server
    ports: ["127.0.0.1:8002:8000"]

volumes:
  data:
