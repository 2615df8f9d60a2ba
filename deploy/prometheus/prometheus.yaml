global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yaml]
scrape_configs:
  - job_name: warmroute
    static_configs:
      - targets: ["gateway:8001"]
        labels: {namespace: compose}
