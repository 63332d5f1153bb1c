# docs/kubernetes.md explains how to install this chart.

# Build the image from the Dockerfile, and push it to your own registry.
image:
  repository: outfall
  # The default is the chart's appVersion.
  tag: ""
  pullSecrets: []

# Required. The workers' Kafka brokers, separated by commas. A connector uses them unless its file names others.
brokers: ""
# The topic in which the workers share their state. Their consumer group has the same name.
# The default is outfall.connectors. Give each installation on one Kafka cluster its own.
connectorsTopic: ""
# The [kafka] and [aws] sections with which the workers and the route map log in to the brokers.
logins: ""

# The text of each connector file or Debezium config, by its file name. The workers take up a change without a restart.
connectors: {}

# Each key of the Secret becomes a file in /etc/outfall/secrets. A connector refers to it as ${file:/etc/outfall/secrets/KEY}.
# The key `token` is required, and protects the API and the console. The route map needs its URL in `routes-database`.
secrets:
  # The name of a Secret that you manage. Without one, the chart makes a Secret of `values`.
  existing: ""
  values: {}

workers:
  replicas: 2
  extraArgs: []
  extraEnv: []
  # The chart works out the memory limit from these figures, as docs/fleets.md explains.
  sizing:
    # Connectors that are created through the API, or that share a file with another.
    otherConnectors: 0
    # How many connectors of one worker may have a backlog at the same time.
    busyConnectors: 4
    largestRowMegabytes: 1
  # This replaces the computed requests and limits.
  resources: {}
  nodeSelector: {}
  tolerations: []

# For example, the annotation that gives the pods an IAM role.
serviceAccount:
  annotations: {}

routeMap:
  enabled: false
  replicas: 2
  extraArgs: []
  resources:
    requests: { cpu: 50m, memory: 64Mi }
    limits: { memory: 256Mi }

# The first two need the Prometheus Operator. The dashboard is a ConfigMap for Grafana's sidecar.
monitoring:
  serviceMonitor: false
  rules: false
  dashboard: false
  # The address of your copy of the runbooks. Each alert links to its section.
  runbooksUrl: docs/runbooks.md
  # The labels by which your Prometheus selects its monitors and rules.
  labels: {}
