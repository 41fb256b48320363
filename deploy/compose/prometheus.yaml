global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yaml]

# The dashboard and the alerts tell targets apart by `role`. Some of the proxy's series have a role
# of their own, that of the pool that they describe, which honor_labels keeps.
scrape_configs:
  - job_name: baton-proxy
    honor_labels: true
    authorization: {credentials_file: admin-key}
    dns_sd_configs:
      - {names: [proxy], type: A, port: 8000, refresh_interval: 10s}
    relabel_configs:
      - {source_labels: [__meta_dns_name], target_label: role}

  # A proxy that has stopped vanishes from DNS, and would never count as down. This job keeps only
  # `up`, which says whether any replica answers.
  - job_name: baton-any-proxy
    authorization: {credentials_file: admin-key}
    static_configs:
      - {targets: ["proxy:8000"], labels: {role: proxy}}
    metric_relabel_configs:
      - {source_labels: [__name__], regex: .+, action: drop}

  - job_name: baton-engines
    honor_labels: true
    dns_sd_configs:
      - {names: [prefill, decode, engine], type: A, port: 8000, refresh_interval: 10s}
    relabel_configs:
      - {source_labels: [__meta_dns_name], target_label: role}
      - {source_labels: [role], regex: engine, target_label: role, replacement: both}
