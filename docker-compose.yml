# The help desk: tickets -> two relays -> a broker -> reporting. See docs/helpdesk.md.
# It needs POSTGRES_PASSWORD, HELPDESK_TOKENS and ARCHIVE_TOKEN, which have no defaults.
name: postrider

x-health: &health
  interval: 2s
  timeout: 6s
  retries: 30

x-program: &program
  build: .
  restart: unless-stopped
  stop_grace_period: 15s

x-password: &password
  PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}

# One relay leads the route, and the other takes over if it stops.
x-relay: &relay
  <<: *program
  command: [postrider, relay]
  environment:
    <<: *password
    POSTRIDER_DB: postgres://postgres@postgres:5432/tickets?sslmode=disable
    POSTRIDER_TO: ${BROKER_URL:-nats://nats:4222}
    POSTRIDER_LISTEN: 0.0.0.0:9464
  healthcheck:
    <<: *health
    test: [CMD, postrider, probe, "http://127.0.0.1:9464/readyz"]
  depends_on:
    tickets: {condition: service_healthy} # it creates the tables
    nats: {condition: service_healthy}

services:
  tickets:
    <<: *program
    command: [helpdesk, tickets]
    environment:
      <<: *password
      POSTRIDER_DB: postgres://postgres@postgres:5432/tickets?sslmode=disable
      POSTRIDER_LISTEN: 0.0.0.0:8080
      POSTRIDER_TOKENS: ${HELPDESK_TOKENS:?set HELPDESK_TOKENS to TENANT=TOKEN}
      POSTRIDER_ARCHIVE_TOKEN: ${ARCHIVE_TOKEN:?set ARCHIVE_TOKEN}
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *health
      test: [CMD, postrider, probe, "http://127.0.0.1:8080/readyz"]
    depends_on:
      postgres: {condition: service_healthy}

  relay-a:
    <<: *relay
    ports: ["127.0.0.1:9464:9464"]

  relay-b:
    <<: *relay
    ports: ["127.0.0.1:9465:9464"]

  reporting:
    <<: *program
    command: [helpdesk, reporting]
    environment:
      <<: *password
      POSTRIDER_DB: postgres://postgres@postgres:5432/reporting?sslmode=disable
      POSTRIDER_FROM: ${BROKER_URL:-nats://nats:4222}
      POSTRIDER_LISTEN: 0.0.0.0:8081
      POSTRIDER_TOKENS: ${HELPDESK_TOKENS:?set HELPDESK_TOKENS to TENANT=TOKEN}
      POSTRIDER_ARCHIVE: http://tickets:8080/archive
      POSTRIDER_ARCHIVE_TOKEN: ${ARCHIVE_TOKEN:?set ARCHIVE_TOKEN}
    ports: ["127.0.0.1:8081:8081"]
    healthcheck:
      <<: *health
      test: [CMD, postrider, probe, "http://127.0.0.1:8081/readyz"]
    depends_on:
      postgres: {condition: service_healthy}
      nats: {condition: service_healthy}

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    configs:
      - {source: databases, target: /docker-entrypoint-initdb.d/databases.sql}
    volumes: ["postgres:/var/lib/postgresql/data"]
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      <<: *health
      # By TCP, because the server that runs the first-start scripts has only a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1]

  nats:
    image: nats:2-alpine
    restart: unless-stopped
    command: [nats-server, --jetstream, --store_dir, /data, --http_port, "8222"]
    volumes: ["nats:/data"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]

  # BROKER_URL=kafka://kafka:9092 docker compose --profile kafka up
  kafka:
    profiles: [kafka]
    image: apache/kafka:4.0.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      <<: *health
      timeout: 20s
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:9092"]

  # BROKER_URL=amqp://guest:guest@rabbitmq:5672/ docker compose --profile rabbitmq up
  rabbitmq:
    profiles: [rabbitmq]
    image: rabbitmq:4
    restart: unless-stopped
    hostname: rabbitmq # its data is kept under the host's name
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      <<: *health
      timeout: 20s
      test: [CMD, gosu, rabbitmq, rabbitmq-diagnostics, -q, check_port_connectivity]

  # BROKER_URL=redis://redis:6379 docker compose --profile redis up
  redis:
    profiles: [redis]
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --appendfsync, always]
    volumes: ["redis:/data"]
    healthcheck:
      <<: *health
      test: [CMD, redis-cli, ping]

configs:
  databases:
    content: |
      CREATE DATABASE tickets;
      CREATE DATABASE reporting;

volumes:
  postgres:
  nats:
  kafka:
  rabbitmq:
  redis:
