# fp8d on the first GPU, with Prometheus and Grafana. Nothing here asks who is calling, so every port
# is published on loopback only.
name: fp8d

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  fp8d:
    <<: *confined
    image: fp8d
    pull_policy: build
    build:
      context: ..
    command: [--allow_unauthenticated, "--device=cuda:0", --shutdown_grace=30s]
    stop_grace_period: 40s
    read_only: true
    ports: ["127.0.0.1:50051:50051"]
    volumes: ["state:/var/lib/fp8d"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./helm/fp8d/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.3.1
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fp8d.json
    volumes:
      - ./compose/grafana-datasources.yaml:/etc/grafana/provisioning/datasources/fp8d.yaml:ro
      - ./compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/fp8d.yaml:ro
      - ./helm/fp8d/monitoring/dashboard.json:/etc/grafana/dashboards/fp8d.json:ro

volumes:
  state:
  prometheus:
