# A Dask cluster and a job that uses it. Build the image from docker/cpu.Dockerfile, and set its name and the two claims.
# Every pod mounts the results, so that claim must be ReadWriteMany.
apiVersion: v1
kind: Service
metadata:
  name: histolink-scheduler
spec:
  selector: {histolink-cluster: scheduler}
  ports:
    - {name: dask, port: 8786}
---
# Whoever reaches a scheduler can run code on its workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: histolink-cluster
spec:
  podSelector:
    matchExpressions: [{key: histolink-cluster, operator: Exists}]
  ingress:
    - from:
        - podSelector:
            matchExpressions: [{key: histolink-cluster, operator: Exists}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: histolink-scheduler
spec:
  selector:
    matchLabels: {histolink-cluster: scheduler}
  template:
    metadata:
      labels: {histolink-cluster: scheduler}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      containers:
        - name: scheduler
          image: histolink:0.1.0
          command: [dask, scheduler, --no-dashboard]
          resources:
            requests: {cpu: "1", memory: 2Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: histolink-workers
spec:
  replicas: 16
  selector:
    matchLabels: {histolink-cluster: worker}
  template:
    metadata:
      labels: {histolink-cluster: worker}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: worker
          image: histolink:0.1.0
          command: [dask, worker, "tcp://histolink-scheduler:8786", --nthreads=1, --no-dashboard]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 3Gi}
          volumeMounts:
            - {name: slides, mountPath: /slides, readOnly: true}
            - {name: results, mountPath: /results}
      volumes:
        - name: slides
          persistentVolumeClaim: {claimName: slides, readOnly: true}
        - name: results
          persistentVolumeClaim: {claimName: histolink-results}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: histolink-on-dask
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {histolink-cluster: client}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: histolink
          image: histolink:0.1.0
          command: [histolink]
          args: [prelabel, /slides, --output=/results/prelabel, "--scheduler=tcp://histolink-scheduler:8786"]
          resources:
            requests: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: slides, mountPath: /slides, readOnly: true}
            - {name: results, mountPath: /results}
      volumes:
        - name: slides
          persistentVolumeClaim: {claimName: slides, readOnly: true}
        - name: results
          persistentVolumeClaim: {claimName: histolink-results}
