# Keeps a Cytomine project in sync. Build the image from docker/cpu.Dockerfile, and set its name, the project and the keys.
apiVersion: v1
kind: Secret
metadata:
  name: histolink-cytomine
stringData:
  CYTOMINE_HOST: cytomine.example.org
  CYTOMINE_PUBLIC_KEY: replace-me
  CYTOMINE_PRIVATE_KEY: replace-me
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: histolink-watch
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: histolink-watch
spec:
  # A result folder has one watch, so the old pod must go before the new one starts.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: histolink-watch
  template:
    metadata:
      labels:
        app.kubernetes.io/name: histolink-watch
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: histolink
          image: histolink:0.1.0
          command: [histolink]
          args:
            - cytomine
            - sync
            - --project=42
            - --output=/results/project-42
            - --watch
            # A container sees all the node's cores, whatever it was promised.
            - --workers=4
            # Probes come to the pod's address, not to loopback.
            - --metrics-host=0.0.0.0
            - --metrics-port=9464
          envFrom:
            - secretRef:
                name: histolink-cytomine
          ports:
            - name: metrics
              containerPort: 9464
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 20
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: results, mountPath: /results}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: results
          persistentVolumeClaim:
            claimName: histolink-watch
        - name: tmp
          emptyDir: {}
