# The images are those of tests/images/services.py.
x-timing: &timing
  interval: 1h
  timeout: 2m
  start_period: 10m
  start_interval: 2s

services:
  main:
    build: .
    command: [httpd, -f, -p, "8080", -h, /app]
    ports: ["8080:8080"]
    dns_opt: ["timeout:30", "attempts:5"] # in the lab, a dockerd that has just been restored is slow to answer
    environment:
      PGHOST: db
      PGUSER: postgres
      PRICE: $$5 at ${SHOP:-the market}
    depends_on:
      seed: { condition: service_completed_successfully }
      cache: { condition: service_healthy }
    healthcheck:
      <<: *timing
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8080"]
  seed:
    image: clients:1
    command: [psql, --host=db, --username=postgres, --set=ON_ERROR_STOP=1, --file=/seed.sql]
    volumes: [./seed.sql:/seed.sql:ro]
    depends_on:
      db: { condition: service_healthy }
  db:
    image: postgres:1
    healthcheck:
      <<: *timing
      test: [CMD, pg_isready, --host=127.0.0.1]
  cache:
    image: redis:1
