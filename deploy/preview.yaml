# Runs a test version (a sandbox) of the billing consumer. It handles only the records with the routing key pr-12.
#
# When the pod is deleted, the `claim` container releases the routing key. The `billing` container then finishes
# its remaining records, and the sandbox's consumer group is deleted.
# If the node dies instead, nothing renews the claim. The route map then releases the sandbox two minutes later.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: billing-pr-12
spec:
  # Only one pod can hold the claim, so a rollout must stop the old pod before it starts the new one.
  # After an eviction, the two pods do overlap. The new `billing` container may then join the sandbox that is
  # being released. It must exit when that sandbox ends, so that Kubernetes restarts it.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: &labels
      app: billing-pr-12
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 90
      containers:
        - name: claim
          image: outfall
          args: [sandbox, exec, pr-12, --topic, outbox.event.order, --key, pr-12, --ttl, 2m, --drain, 20s, --, sleep, infinity]
          env: &env
            - { name: OUTFALL_SERVICE, value: billing }
            - { name: OUTFALL_SANDBOX, value: pr-12 }
            - { name: OUTFALL_ROUTES_URL, value: "http://outfall-routes:8084" }
            - name: OUTFALL_API_TOKEN
              valueFrom:
                secretKeyRef: { name: outfall-routes, key: token }
        - name: billing
          image: billing:pr-12
          env: *env
          lifecycle:
            # Keep the consumer running until the `claim` container's --drain period has ended.
            preStop:
              sleep: { seconds: 25 }
