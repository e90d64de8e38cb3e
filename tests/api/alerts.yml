# For `promtool test rules`: the alerts that page fire when they should, and only then.
rule_files: [../../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'forebay_volume_health{volume="a", health="failed"}', values: 0 0 1 1 1 0 }
      - { series: 'forebay_volume_health{volume="b", health="healthy"}', values: 1x5 }
      - { series: 'forebay_volume_media_errors_total{volume="a"}', values: 0 0 0 1 1 1 }
      - { series: 'forebay_volume_device_events_total{volume="a", event="tag_failures"}', values: 0 0 0 1 1 1 }
      - { series: 'forebay_listener_up{listener="l"}', values: 1 0 0 0 1 1 }
    alert_rule_test:
      - { eval_time: 2m, alertname: ForebayVolumeFailed }
      - eval_time: 4m
        alertname: ForebayVolumeFailed
        exp_alerts:
          - exp_labels: { severity: critical, volume: a, health: failed }
            exp_annotations: { summary: "Volume a does no I/O; `forebay status` says why." }
      - { eval_time: 5m, alertname: ForebayVolumeFailed }
      - { eval_time: 2m, alertname: ForebayDataDamaged }
      - eval_time: 4m
        alertname: ForebayDataDamaged
        exp_alerts:
          - exp_labels: { severity: critical, volume: a }
            exp_annotations: { summary: "Volume a holds damaged blocks; `forebay scrub` lists them." }
      - eval_time: 3m
        alertname: ForebayListenerDown
        exp_alerts:
          - exp_labels: { severity: critical, listener: l }
            exp_annotations: { summary: "Hosts cannot connect to l." }
