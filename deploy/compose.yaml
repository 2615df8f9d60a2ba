# Two CPU replicas, a gateway and its store, Prometheus and Grafana. See docs/deploying.md.
name: warmroute

x-server: &server
  restart: unless-stopped
  stop_grace_period: 330s
  volumes: ["models:/cache"]

x-replica: &replica
  <<: *server
  build: {context: .., dockerfile: deploy/Dockerfile, target: replica}
  command: [replica]
  environment:
    WARMROUTE_MODEL: ${WARMROUTE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    WARMROUTE_SECRET: &secret ${WARMROUTE_SECRET:?set it to a long random string}
    WARMROUTE_THREADS: ${WARMROUTE_THREADS:-2}
    WARMROUTE_KV_CACHE_MEMORY_BYTES: "1073741824"
    HF_TOKEN:

services:
  replica-0: *replica
  replica-1: *replica

  gateway:
    <<: *server
    build: {context: .., dockerfile: deploy/Dockerfile, target: gateway}
    command: [gateway, "http://replica-0:8000", "http://replica-1:8000"]
    environment:
      WARMROUTE_SECRET: *secret
      WARMROUTE_ADMIN_TOKEN: &token ${WARMROUTE_ADMIN_TOKEN:?set it to a long random string}
      WARMROUTE_STATE: redis://valkey:6379
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    networks: [default, state]
    depends_on: [replica-0, replica-1, valkey]

  valkey:
    image: valkey/valkey:9.1
    restart: unless-stopped
    command: [valkey-server, --save, "", --protected-mode, "no"]
    networks: [state]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:11.6.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_ADMIN_PASSWORD: *token
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/warmroute.json
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/warmroute.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/warmroute.yaml:ro
      - ./grafana/warmroute.json:/etc/grafana/dashboards/warmroute.json:ro
    ports: ["127.0.0.1:3000:3000"]

networks:
  state: {internal: true}

volumes:
  models:
  prometheus:
