# A preview of the billing consumer, which takes the records with the routing key pr-12.
#
# When the pod is deleted, `claim` ends the claim, `billing` drains, and the group is deleted.
# When the node dies instead, nobody renews the claim, and the route map does the same two minutes later.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: billing-pr-12
spec:
  # One pod holds the claim, and in a rollout the old one must let go before the new one takes it. After an
  # eviction the two overlap, so `billing` may join the claim that is ending. It must then exit, to be restarted.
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
            # It must keep consuming through the drain.
            preStop:
              sleep: { seconds: 25 }
