# prometheus --config.file=cluster/monitoring/prometheus.yml
#
# The target is the scheduler's dashboard server, as in `distgemm cluster --dashboard-address 8787`.
# It listens on loopback, so run Prometheus on that host or through an SSH tunnel. A scheduler with
# --dashboard-prefix needs the same prefix in metrics_path.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: distgemm
    metrics_path: /metrics
    static_configs:
      - targets: ["127.0.0.1:8787"]
