# One run on a cluster that the Dask operator makes for it. See README.md beside this file.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: dfisher
spec:
  job:
    spec:
      restartPolicy: OnFailure # The same command resumes the run.
      containers:
        - name: job
          image: &image registry.example.com/dfisher:0.2.0
          args:
            - dfisher
            - run
            - --train=curated=s3://my-bucket/curated
            - --train=web=s3://my-bucket/web/{00000..00127}.tar
            - --test=s3://my-bucket/test
            - --out=s3://my-bucket/runs/first
          envFrom: &storage
            - secretRef:
                name: dfisher-storage
          resources:
            requests: { cpu: "1", memory: 4Gi }
  cluster:
    spec:
      worker:
        replicas: 16
        spec:
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - --name=$(DASK_WORKER_NAME)
                - --nthreads=1
                # 0.9 of limits.memory. Dask's default divides that limit by the node's core count.
                - --memory-limit=0.9
                - --no-dashboard
              envFrom: *storage
              resources:
                requests: { cpu: "1", memory: 4Gi }
                limits: { memory: 4Gi }
      scheduler:
        spec:
          containers:
            - name: scheduler
              image: *image
              args: [dask, scheduler, --no-dashboard]
              ports:
                - { name: tcp-comm, containerPort: 8786, protocol: TCP }
                - { name: http-dashboard, containerPort: 8787, protocol: TCP }
              readinessProbe:
                httpGet: { port: http-dashboard, path: /health }
              resources:
                requests: { cpu: "1", memory: 2Gi }
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: dfisher
            dask.org/component: scheduler
          ports:
            - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
            - { name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP }
---
# A Dask scheduler runs any code that it is sent, so only this job and the operator may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dfisher
spec:
  podSelector:
    matchLabels:
      dask.org/cluster-name: dfisher
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              dask.org/cluster-name: dfisher
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: dask-operator
