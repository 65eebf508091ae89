global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  # The alerts select this name.
  - job_name: fp8d
    static_configs:
      - targets: ["fp8d:9464"]
