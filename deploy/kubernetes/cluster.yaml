# A standing cluster. Apply namespace.yaml first, and put the AWS_* variables in the secret kmedist-storage.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata: {name: kmedist, namespace: kmedist}
spec:
  worker:
    replicas: 8
    spec:
      containers:
        - name: worker
          image: kmedist  # where you pushed the image
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --memory-limit, 2GiB]
          envFrom: [{secretRef: {name: kmedist-storage}}]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
      securityContext: {runAsNonRoot: true}
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: kmedist  # where you pushed the image
          args: [dask, scheduler]
          envFrom: [{secretRef: {name: kmedist-storage}}]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          ports: [{name: tcp-comm, containerPort: 8786}, {name: http-dashboard, containerPort: 8787}]
      securityContext: {runAsNonRoot: true}
    service:
      type: ClusterIP
      selector: {dask.org/cluster-name: kmedist, dask.org/component: scheduler}
      ports:
        - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
