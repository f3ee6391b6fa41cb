# start.py fills in the dashboard's URL and puts the token beside its copy of this file.
# For a Prometheus of your own, take the job and change the URL and the token's path.
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: ray
    authorization:
      credentials_file: auth_token
    # The dashboard lists every node's metrics port, also as the cluster grows.
    http_sd_configs:
      - url: http://127.0.0.1:8265/api/prometheus/sd
        refresh_interval: 5s
        authorization:
          type: Bearer # Prometheus 2.42 leaves out this default here
          credentials_file: auth_token
