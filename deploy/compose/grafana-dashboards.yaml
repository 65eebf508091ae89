apiVersion: 1
providers:
  - name: fp8d
    type: file
    options:
      path: /etc/grafana/dashboards
