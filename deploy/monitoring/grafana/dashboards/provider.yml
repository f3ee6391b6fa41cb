apiVersion: 1
providers:
  - name: qfleet
    type: file
    options:
      path: $QFLEET_GRAFANA/dashboards
