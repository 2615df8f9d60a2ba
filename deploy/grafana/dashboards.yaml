apiVersion: 1
providers:
  - name: warmroute
    type: file
    options: {path: /etc/grafana/dashboards}
