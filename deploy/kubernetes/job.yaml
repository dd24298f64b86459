# One pipeline, on a cluster that ends with it. The operator tells it where the scheduler is.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata: {name: classify, namespace: kmedist}
spec:
  job:
    spec:
      # The operator removes the cluster only once this pod has ended. After status 75, create the job again to resume.
      restartPolicy: Never
      containers:
        - name: job
          image: kmedist  # where you pushed the image
          args: [python, pipelines/classify_bags.py, "s3://bucket/cells.parquet", --bag, person, --label, status,
                 -o, "s3://bucket/out", --workers, "8"]
          envFrom: [{secretRef: {name: kmedist-storage}}]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
      securityContext: {runAsNonRoot: true}
  cluster:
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
          selector: {dask.org/cluster-name: classify, dask.org/component: scheduler}
          ports:
            - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
            - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
