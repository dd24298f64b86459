# Whoever reaches a scheduler can run code on it, so only this namespace and the operator may.
# The cluster's network plugin has to enforce policies.
apiVersion: v1
kind: Namespace
metadata: {name: kmedist}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: private, namespace: kmedist}
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: dask-operator}}
